# Submits each night to the cluster of infra/kuberay/ray-cluster.yaml. See docs/nightly.md.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: crossfuse-nightly
spec:
  schedule: "0 2 * * *"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 3
      activeDeadlineSeconds: 79200  # A night that hangs would otherwise forbid the next ones.
      podFailurePolicy:
        rules:
          # Bad config, rejected and bad_data: a retry would say the same.
          - action: FailJob
            onExitCodes: {operator: In, values: [2, 3, 4]}
      template:
        spec:
          restartPolicy: Never
          securityContext:
            runAsNonRoot: true
          containers:
            - name: submit
              image: crossfuse:cpu
              command:
                - crossfuse
                - submit
                - --address=http://crossfuse-head-svc:8265
                - --stop-on-interrupt  # Past the deadline, the job would otherwise keep the lock.
                - --
              args:
                - nightly
                - /etc/crossfuse/config.yaml
                - cluster.workers=2
                - cluster.device=cuda
                - nightly.wait_minutes=120
              env:
                - name: RAY_AUTH_TOKEN
                  valueFrom:
                    secretKeyRef: {name: crossfuse-ray-token, key: auth_token}
              volumeMounts:
                - {name: config, mountPath: /etc/crossfuse, readOnly: true}
              resources:
                requests: {cpu: 500m, memory: 1Gi}
                limits: {memory: 2Gi}
          volumes:
            - name: config
              configMap:
                name: crossfuse-config
