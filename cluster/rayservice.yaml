# Roundhouse on Kubernetes, with KubeRay 1.7. It has never run on a cluster.
#
# It needs two things from you:
# - An image with bash, wget and a checkout installed by `pip install .`, as its working directory.
# - A key: kubectl create secret generic roundhouse --from-literal=api-key=...
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: roundhouse
spec:
  serveConfigV2: |
    http_options: {host: 0.0.0.0, port: 8000}
    applications:
      - name: roundhouse
        import_path: app.main:build
        args:
          models:
            chat:
              kind: generator
              source: HuggingFaceTB/SmolLM2-360M-Instruct
              adapters: {sql: ./demos/sql, json: ./demos/json}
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
            ray_actor_options: {num_cpus: 4}
            autoscaling_config: {min_replicas: 1, max_replicas: 4, target_ongoing_requests: 12}
          - name: embed
            ray_actor_options: {num_cpus: 2}
            autoscaling_config: {min_replicas: 1, max_replicas: 2, target_ongoing_requests: 2}
          - name: auto
            ray_actor_options: {num_cpus: 2}
  rayClusterConfig:
    rayVersion: "2.61.0"
    enableInTreeAutoscaling: true
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams: {num-cpus: "0"} # models run on the workers
      template:
        spec:
          containers:
            - name: ray
              image: &image roundhouse:0.1.0
              env: &env
                - name: ROUNDHOUSE_API_KEY
                  valueFrom: {secretKeyRef: {name: roundhouse, key: api-key}}
                - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
                - {name: RAY_SERVE_THROUGHPUT_OPTIMIZED, value: "1"}
                - {name: RAY_SERVE_ENABLE_HA_PROXY, value: "1"}
                # Each change of ingress replicas reloads HAProxy, which would cut streams 120 s later.
                - {name: RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S, value: "3600"}
                - {name: RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH, value: "2147483647"}
              resources:
                limits: {cpu: "2", memory: 4Gi}
    workerGroupSpecs:
      - groupName: cpu
        replicas: 1
        minReplicas: 1
        maxReplicas: 3
        template:
          spec:
            containers:
              - name: ray
                image: *image
                env: *env
                resources:
                  limits: {cpu: "8", memory: 12Gi}
