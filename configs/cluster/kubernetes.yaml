# Two nodes of eight GPUs behind http://fastdeploy-dp:8000/v1. Needs Kubernetes 1.28 or later.
#   kubectl create secret generic fastdeploy-dp \
#     --from-file=api-key=<(openssl rand -hex 32) --from-file=cluster-secret=<(openssl rand -hex 32)
#   kubectl apply -f configs/cluster/kubernetes.yaml
apiVersion: v1
kind: Service
metadata:
  name: fastdeploy-dp
spec:
  selector:
    statefulset.kubernetes.io/pod-name: fastdeploy-dp-0  # only the head runs the API
  ports:
    - {name: api, port: 8000, targetPort: api}
---
# Gives the head a name, which the others need before it is ready.
apiVersion: v1
kind: Service
metadata:
  name: fastdeploy-dp-nodes
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: fastdeploy-dp}
  ports:
    - {name: head, port: 7000}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: fastdeploy-dp
spec:
  replicas: 2  # as --nnodes
  serviceName: fastdeploy-dp-nodes
  podManagementPolicy: Parallel  # the head is not ready until the others have joined
  updateStrategy: {type: OnDelete}  # the head would refuse a pod with a new model, and stall the rollout
  selector:
    matchLabels: {app: fastdeploy-dp}
  template:
    metadata:
      labels: {app: fastdeploy-dp}
    spec:
      terminationGracePeriodSeconds: 150  # --drain-timeout, and time to stop
      enableServiceLinks: false
      containers:
        - name: launcher
          image: fastdeploy-dp  # built from the Dockerfile on a vLLM image; put your registry in front
          args:
            - --engine=vllm
            - --model=Qwen/Qwen3-4B
            - --dp=16
            - --nnodes=2
            - --head=fastdeploy-dp-0.fastdeploy-dp-nodes:7000
            - --min-ready-ranks=8  # a head that restarts need not wait for a node that is down
            - --host=0.0.0.0
            - --port=8000
            - --probe-port=8001
            - --drain-timeout=120
          env:
            - name: FD_DP_NODE_RANK
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}
            - name: FD_DP_ADVERTISE_HOST
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - name: FD_DP_API_KEY
              valueFrom:
                secretKeyRef: {name: fastdeploy-dp, key: api-key}
            - name: FD_DP_CLUSTER_SECRET
              valueFrom:
                secretKeyRef: {name: fastdeploy-dp, key: cluster-secret}
          ports:
            - {name: api, containerPort: 8000}
            - {name: probes, containerPort: 8001}
          # /live answers while the model downloads and loads, which has the launcher's own deadline.
          startupProbe:
            httpGet: {path: /live, port: probes}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /live, port: probes}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /health, port: probes}
            periodSeconds: 2
            timeoutSeconds: 2
          resources:
            limits: {nvidia.com/gpu: 8}
          volumeMounts:
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: shared-memory  # a container's own 64 MiB are too few for GPU engines
          emptyDir: {medium: Memory, sizeLimit: 16Gi}
