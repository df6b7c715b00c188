# Two nodes of eight GPUs behind http://fastdeploy-dp:8000/v1. Needs Kubernetes 1.28 or later.
#   kubectl create secret generic fastdeploy-dp \
#     --from-file=api-key=<(openssl rand -hex 32) --from-file=cluster-secret=<(openssl rand -hex 32)
#   kubectl apply -f configs/cluster/kubernetes.yaml
apiVersion: v1
kind: Service
metadata:
  name: fastdeploy-dp
spec:
  selector: {app: fastdeploy-dp}  # every pod serves the API, so any one may be lost
  ports:
    - {name: api, port: 8000, targetPort: api}
---
# Gives the head a DNS name. Worker nodes need that name before the head is ready.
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
  replicas: 2  # must equal --nnodes
  serviceName: fastdeploy-dp-nodes
  podManagementPolicy: Parallel  # the head is not ready until the worker nodes have joined
  updateStrategy: {type: OnDelete}  # a rolling update would stall: the head refuses a pod with a new model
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
          image: fastdeploy-dp  # built from the Dockerfile on a vLLM image; prefix it with your registry
          args:
            - --engine=vllm
            - --model=Qwen/Qwen3-4B
            - --dp=16
            - --nnodes=2
            - --head=fastdeploy-dp-0.fastdeploy-dp-nodes:7000
            - --serve-api
            - --min-ready-ranks=8  # a head that restarts need not wait for a node that is down
            - --host=0.0.0.0
            - --port=8000
            - --probe-port=8001
            - --drain-timeout=120
          env:
            - {name: XDG_STATE_HOME, value: /state}
            - {name: HOME, value: /cache}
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
          # /live already answers while the model downloads and loads. The launcher has its own timeout for that.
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
            httpGet: {path: /health, port: api}
            periodSeconds: 2
            timeoutSeconds: 2
          resources:
            limits: {nvidia.com/gpu: 8}
          volumeMounts:
            - {name: shared-memory, mountPath: /dev/shm}
            - {name: state, mountPath: /state}
            - {name: cache, mountPath: /cache}
      volumes:
        - name: shared-memory  # the default of 64 MiB is too small for GPU engines
          emptyDir: {medium: Memory, sizeLimit: 16Gi}
  volumeClaimTemplates:
    - metadata: {name: state}  # stored responses, operators' changes and logs outlive the pod here
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: 8Gi}}
    - metadata: {name: cache}  # so a restart need not download the model and compile its kernels again
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: 64Gi}}
