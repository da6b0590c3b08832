# The spec of the controller's Deployment. deployment.rs fills in the words in capitals.
replicas: 1
selector:
  matchLabels:
    app.kubernetes.io/name: keylet-controller
template:
  metadata:
    labels:
      app.kubernetes.io/name: keylet-controller
    annotations:
      prometheus.io/scrape: "true"
      prometheus.io/port: "PORT"
  spec:
    serviceAccountName: keylet-controller
    # A box cannot give its Node this label, so the pod is never scheduled onto one.
    nodeSelector:
      kubernetes.io/os: linux
    securityContext:
      runAsNonRoot: true
      runAsUser: 65532
      runAsGroup: 65532
      seccompProfile:
        type: RuntimeDefault
    containers:
    - name: controller
      image: IMAGE
      args: ARGS
      ports:
      - name: http
        containerPort: PORT
      livenessProbe:
        httpGet:
          path: /healthz
          port: http
        timeoutSeconds: 5
      readinessProbe:
        httpGet:
          path: /readyz
          port: http
        timeoutSeconds: 5
      resources:
        requests:
          cpu: 50m
          memory: 32Mi
        limits:
          cpu: "1"
          memory: 256Mi
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities:
          drop:
          - ALL
