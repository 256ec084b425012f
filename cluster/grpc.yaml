# The gRPC port of rayservice.yaml. It has never run on a cluster.
# Only the pods with an ingress replica listen on it. So the service is headless: its name gives every
# pod's address, and a gRPC client tries them until one accepts.
apiVersion: v1
kind: Service
metadata:
  name: roundhouse-grpc
spec:
  clusterIP: None
  selector: {app: roundhouse-cpu}
  ports:
    - {name: grpc, port: 50051, appProtocol: grpc}
