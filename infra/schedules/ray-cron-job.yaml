# Each night on a cluster of its own. docs/nightly.md creates the secrets and the config.
apiVersion: ray.io/v1
kind: RayCronJob
metadata:
  name: crossfuse-nightly
spec:
  schedule: "0 2 * * *"
  timeZone: Etc/UTC  # KubeRay 1.7 or later.
  jobTemplate:
    # KubeRay retries every exit but 0, and a verdict would only repeat.
    entrypoint: >-
      crossfuse nightly /etc/crossfuse/config.yaml --exit-zero
      cluster.workers=16 cluster.device=cuda
    backoffLimit: 2
    activeDeadlineSeconds: 79200  # It ends before the next night.
    shutdownAfterJobFinishes: true
    ttlSecondsAfterFinished: 60
    rayClusterSpec:
      rayVersion: "2.61.0"
      authOptions:
        mode: token
        secretName: crossfuse-ray-token
      headGroupSpec:
        rayStartParams:
          # Only the driver runs here. Keep this pod off pre-emptible nodes.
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
                volumeMounts:
                  - {name: config, mountPath: /etc/crossfuse, readOnly: true}
                resources:
                  requests: {cpu: "4", memory: 16Gi}
                  limits: {cpu: "4", memory: 16Gi}
            volumes:
              - name: config
                configMap:
                  name: crossfuse-config
      workerGroupSpecs:
        - groupName: gpu
          replicas: 2
          minReplicas: 2
          maxReplicas: 2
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
