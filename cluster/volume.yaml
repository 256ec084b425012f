# The volume that all pods of rayservice.yaml share. It stands apart, so that it outlives the service.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: roundhouse
spec:
  accessModes: [ReadWriteMany] # add a storageClassName if the default class cannot do this
  resources:
    requests: {storage: 100Gi}
