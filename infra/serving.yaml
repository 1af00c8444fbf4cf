# Serves the champion, and follows it. docs/serving.md creates the token.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: crossfuse-serve
spec:
  selector:
    matchLabels: {app: crossfuse-serve}
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  template:
    metadata:
      labels: {app: crossfuse-serve}
    spec:
      securityContext:
        runAsNonRoot: true
      # The drain, and then the requests that are still held.
      terminationGracePeriodSeconds: 40
      containers:
        - name: serve
          image: crossfuse:cpu
          command: [crossfuse, serve, "models:/clicks@champion"]
          # A worker for each core that is requested.
          args: [--host=0.0.0.0, --port=8000, --workers=2, --drain-seconds=10]
          ports:
            - {name: http, containerPort: 8000}
          envFrom:
            - secretRef:
                name: crossfuse-services
            - secretRef:
                name: crossfuse-serve-token
          # Ten minutes to fetch the first model.
          startupProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 2
            failureThreshold: 300
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          volumeMounts:
            - {name: downloads, mountPath: /tmp}
          # Add the tables' size to the memory. During a swap, the disk holds two versions.
          resources:
            requests: {cpu: "2", memory: 2Gi}
      volumes:
        - name: downloads
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: crossfuse-serve
spec:
  selector: {app: crossfuse-serve}
  ports:
    - {name: http, port: 80, targetPort: http}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: crossfuse-serve
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: crossfuse-serve}
  minReplicas: 2
  maxReplicas: 20
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 60}
