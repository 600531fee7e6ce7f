apiVersion: v1
kind: Namespace
metadata:
  name: plimsoll
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
# Your settings go under the data key config.yaml; `plimsoll config defaults` prints them all.
# It ships without data, so that applying the manifests again never resets them.
apiVersion: v1
kind: ConfigMap
metadata:
  name: plimsoll-config
  namespace: plimsoll
---
# The daemon fills in this and the Secret. They ship empty, so that it needs no right to create others.
apiVersion: v1
kind: ConfigMap
metadata:
  name: plimsoll-state
  namespace: plimsoll
---
apiVersion: v1
kind: Secret
metadata:
  name: plimsoll-webhook-tls
  namespace: plimsoll
---
apiVersion: v1
kind: Service
metadata:
  name: plimsoll
  namespace: plimsoll
  labels:
    app.kubernetes.io/name: plimsoll
spec:
  selector:
    app.kubernetes.io/name: plimsoll
  ports:
    - {name: webhook, port: 443, targetPort: webhook}
    - {name: http, port: 8080, targetPort: http}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: plimsoll
  namespace: plimsoll
  labels:
    app.kubernetes.io/name: plimsoll
spec:
  # There is no leader election, so two daemons must never run at once.
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels:
      app.kubernetes.io/name: plimsoll
  template:
    metadata:
      labels:
        app.kubernetes.io/name: plimsoll
    spec:
      serviceAccountName: plimsoll
      nodeSelector:
        kubernetes.io/os: linux
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: plimsoll
          image: plimsoll
          args: [run, --log-format=json]
          env:
            - name: PLIMSOLL_NAMESPACE
              valueFrom:
                fieldRef:
                  fieldPath: metadata.namespace
          ports:
            - {name: webhook, containerPort: 8443}
            - {name: http, containerPort: 8080}
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            failureThreshold: 6
          resources:
            requests: {cpu: 50m, memory: 128Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
