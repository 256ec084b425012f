# The store that Ray's GCS fault tolerance needs. A managed Redis or Valkey can take its place.
apiVersion: v1
kind: Service
metadata:
  name: roundhouse-redis
spec:
  selector: {app: roundhouse-redis}
  ports: [{port: 6379}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: roundhouse-redis
spec:
  serviceName: roundhouse-redis
  selector:
    matchLabels: {app: roundhouse-redis}
  template:
    metadata:
      labels: {app: roundhouse-redis}
    spec:
      securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
      containers:
        - name: redis
          image: redis:7
          args: [redis-server, --appendonly, "yes", --requirepass, $(PASSWORD)]
          env:
            - name: PASSWORD
              valueFrom: {secretKeyRef: {name: roundhouse, key: redis-password}}
          readinessProbe:
            tcpSocket: {port: 6379}
          volumeMounts: [{name: data, mountPath: /data}]
          resources:
            limits: {cpu: 500m, memory: 1Gi}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 2Gi}
