# Roundhouse on Kubernetes, with KubeRay 1.7. It has never run on a cluster.
# docs/cluster.md has the images, the secret, the volume and the Redis that it needs.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: roundhouse
spec:
  excludeHeadPodFromServeSvc: true
  rayClusterDeletionDelaySeconds: 900 # after an upgrade, the old cluster finishes its streams
  serveConfigV2: |
    http_options: {host: 0.0.0.0, port: 8000}
    applications:
      - name: roundhouse
        import_path: app.main:build
        args:
          state_dir: /shared/state
          grpc_port: 50051 # grpc.yaml is its service
          models:
            chat:
              kind: generator
              source: HuggingFaceTB/SmolLM2-360M-Instruct
              adapters: {sql: ./demos/sql, json: ./demos/json}
              adapter_dir: /shared/adapters
              disk_cache: {path: /shared/kv, max_gb: 20}
            large:
              kind: generator
              source: HuggingFaceTB/SmolLM2-1.7B-Instruct
              kv_cache_gb: 8
              cold_start_timeout_s: 900 # a GPU node may have to boot and pull its image
            embed: {kind: embedder, source: sentence-transformers/all-MiniLM-L6-v2}
            auto:
              kind: router
              source: sentence-transformers/all-MiniLM-L6-v2
              examples: ./demos/routes.csv
              routes: {database: sql, extraction: json}
              default: chat
              min_confidence: 0.7
        deployments:
          - name: chat
            ray_actor_options: {num_cpus: 4, label_selector: {pool: cpu}}
            autoscaling_config: {min_replicas: 2, max_replicas: 6, target_ongoing_requests: 12}
          - name: large
            ray_actor_options: {num_cpus: 4, num_gpus: 1}
            autoscaling_config: {min_replicas: 0, max_replicas: 2, target_ongoing_requests: 12}
          - name: embed
            ray_actor_options: {num_cpus: 2, label_selector: {pool: cpu}}
            autoscaling_config: {min_replicas: 1, max_replicas: 2, target_ongoing_requests: 16}
          - name: auto
            ray_actor_options: {num_cpus: 2, label_selector: {pool: cpu}}
          # These two need no CPU, so they could land on a GPU node and keep it from being released.
          - name: ingress
            num_replicas: 2
            max_replicas_per_node: 1
            ray_actor_options: {num_cpus: 0, label_selector: {pool: cpu}}
          - name: registry
            ray_actor_options: {num_cpus: 0, label_selector: {pool: cpu}}
  rayClusterConfig:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    # Ray keeps its state in Redis, so that the workers go on serving while the head is replaced.
    # With this, KubeRay lets a worker wait 600 s for the GCS, and the head 60 s. A worker must wait longer
    # than the head, so do not put RAY_gcs_rpc_server_reconnect_timeout_s in the `env` that they share.
    gcsFaultToleranceOptions:
      redisAddress: roundhouse-redis:6379
      redisPassword:
        valueFrom: {secretKeyRef: {name: roundhouse, key: redis-password}}
    enableInTreeAutoscaling: true
    autoscalerOptions: {version: v2, idleTimeoutSeconds: 300}
    headGroupSpec:
      labels: {pool: head}
      rayStartParams: {num-cpus: "0"} # models run on the workers
      template:
        spec:
          terminationGracePeriodSeconds: &grace 960
          securityContext: &user
            runAsNonRoot: true
            runAsUser: 1000
            runAsGroup: 1000
            fsGroup: 1000
            fsGroupChangePolicy: OnRootMismatch # else each new pod walks the whole disk cache
          volumes: &volumes
            - name: shared
              persistentVolumeClaim: {claimName: roundhouse}
          initContainers:
            - name: folders
              image: &image roundhouse:0.2.0
              command: [mkdir, -p, /shared/adapters]
              volumeMounts: &mounts
                - {name: shared, mountPath: /shared}
          containers:
            - name: ray
              image: *image
              volumeMounts: *mounts
              env: &env
                - name: ROUNDHOUSE_API_KEY
                  valueFrom: {secretKeyRef: {name: roundhouse, key: api-key}}
                - name: ROUNDHOUSE_ADMIN_KEY
                  valueFrom: {secretKeyRef: {name: roundhouse, key: admin-key}}
                # In an upgrade, the old cluster and the new one use `state_dir` together, as one server.
                - {name: ROUNDHOUSE_SERVER_ID, value: kubernetes-roundhouse}
                - {name: HF_HOME, value: /shared/hub}
                - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
                # On SIGTERM a node drains for up to this long. Keep it under the pod's grace period.
                - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "900"}
                - {name: RAY_SERVE_THROUGHPUT_OPTIMIZED, value: "1"}
                - {name: RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH, value: "2147483647"}
                - {name: RAY_SERVE_REQUEST_PATH_LOG_BUFFER_SIZE, value: "1"}
                - {name: RAY_SERVE_ENABLE_HA_PROXY, value: "1"}
                # Each change of ingress replicas reloads HAProxy, which would cut streams 120 s later.
                - {name: RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S, value: "3600"}
                # A client that sends or reads nothing could otherwise hold a connection for an hour.
                - {name: RAY_SERVE_HAPROXY_TIMEOUT_CLIENT_S, value: "60"}
              resources:
                limits: {cpu: "2", memory: 8Gi}
    workerGroupSpecs:
      - groupName: cpu
        labels: {pool: cpu}
        replicas: 2
        minReplicas: 2
        maxReplicas: 5
        template:
          metadata:
            labels: {app: roundhouse-cpu}
          spec:
            terminationGracePeriodSeconds: *grace
            securityContext: *user
            volumes: *volumes
            containers:
              - name: ray
                image: *image
                volumeMounts: *mounts
                env: *env
                resources:
                  limits: {cpu: "8", memory: 16Gi}
      - groupName: gpu
        labels: {pool: gpu}
        replicas: 0
        minReplicas: 0
        maxReplicas: 2
        template:
          spec:
            terminationGracePeriodSeconds: *grace
            securityContext: *user
            volumes: *volumes
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray
                image: roundhouse:0.2.0-cuda
                volumeMounts: *mounts
                env: *env
                resources:
                  limits: {cpu: "4", memory: 24Gi, nvidia.com/gpu: "1"}
