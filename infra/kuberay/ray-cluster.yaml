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
      replicas: 2
      minReplicas: 0
      maxReplicas: 8
      rayStartParams: {}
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
              resources:
                requests: {cpu: "8", memory: 64Gi, nvidia.com/gpu: "1"}
                limits: {cpu: "8", memory: 64Gi, nvidia.com/gpu: "1"}
