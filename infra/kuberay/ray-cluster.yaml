# A standing cluster for `crossfuse submit`. docs/deployment.md creates the two secrets.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: crossfuse
spec:
  rayVersion: "2.61.0"
  authOptions:
    mode: token
    secretName: crossfuse-ray-token
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
  headGroupSpec:
    rayStartParams:
      # Only drivers run here. Keep this pod off pre-emptible nodes.
      num-cpus: "0"
    template:
      spec:
        securityContext:
          runAsNonRoot: true
        containers:
          - name: ray-head
            image: crossfuse:cuda
            envFrom:
              - secretRef:
                  name: crossfuse-services
            resources:
              requests: {cpu: "4", memory: 16Gi}
              limits: {cpu: "4", memory: 16Gi}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 1
      minReplicas: 0
      maxReplicas: 32
      rayStartParams:
        # 16 GiB, which leaves the rest of /dev/shm to NCCL.
        object-store-memory: "17179869184"
      template:
        spec:
          securityContext:
            runAsNonRoot: true
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: ray-worker
              image: crossfuse:cuda
              envFrom:
                - secretRef:
                    name: crossfuse-services
              volumeMounts:
                - {name: shared-memory, mountPath: /dev/shm}
              # A whole host, so that NCCL can use NVLink. docs/deployment.md adds RDMA.
              resources:
                requests: {cpu: "88", memory: 900Gi, nvidia.com/gpu: "8"}
                limits: {cpu: "88", memory: 900Gi, nvidia.com/gpu: "8"}
          volumes:
            - name: shared-memory
              emptyDir: {medium: Memory, sizeLimit: 64Gi}
