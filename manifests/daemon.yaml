# kustomize's `namespace:` renames this object, perhaps to a namespace that holds other things. So it has no label
# that would affect other pods, no GitOps controller prunes it, and under another name keep-history.yaml protects it.
apiVersion: v1
kind: Namespace
metadata:
  name: plimsoll
  annotations:
    plimsoll.dev/keep-if-renamed: "true"
    argocd.argoproj.io/sync-options: Delete=false,Prune=false
    kustomize.toolkit.fluxcd.io/prune: disabled
---
# Your settings go under the data key config.yaml; `plimsoll config defaults` prints them all.
# The ConfigMap ships without data, so that applying the manifests again never resets your settings.
apiVersion: v1
kind: ConfigMap
metadata:
  name: plimsoll-config
  namespace: plimsoll
  annotations:
    # Without this, Flux removes the data that kubectl has written.
    kustomize.toolkit.fluxcd.io/ssa: Merge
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
# plimsoll's priority is above the workloads that it sizes, and below the cluster's own components.
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: plimsoll
value: 1000000000
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: plimsoll
  namespace: plimsoll
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: plimsoll
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: plimsoll
  namespace: plimsoll
  labels:
    app.kubernetes.io/name: plimsoll
spec:
  # Both replicas serve the webhook. The holder of the Lease plimsoll is the leader, and does everything else.
  replicas: 2
  minReadySeconds: 5
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels:
      app.kubernetes.io/name: plimsoll
  template:
    metadata:
      labels:
        app.kubernetes.io/name: plimsoll
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8080"
    spec:
      serviceAccountName: plimsoll
      priorityClassName: plimsoll
      # The leader saves every checkpoint before it exits.
      terminationGracePeriodSeconds: 60
      # The anti-affinity is only preferred, so that both replicas still run on a single node. Spread constraints
      # would not do: the scheduler ignores them all on a node that lacks one of their labels, such as the zone.
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector: {matchLabels: {app.kubernetes.io/name: plimsoll}}
                matchLabelKeys: [pod-template-hash]
      topologySpreadConstraints:
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: {matchLabels: {app.kubernetes.io/name: plimsoll}}
          matchLabelKeys: [pod-template-hash]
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
                  apiVersion: v1
                  fieldPath: metadata.namespace
            - name: PLIMSOLL_POD_IP
              valueFrom:
                fieldRef:
                  apiVersion: v1
                  fieldPath: status.podIP
            # A private GKE cluster lets its control plane reach only 443 and 10250. On Fargate, or on the
            # host's network, the kubelet has this port: change it here and in the next lines.
            - name: PLIMSOLL_WEBHOOK_LISTEN
              value: ":10250"
          ports:
            - {name: webhook, containerPort: 10250}
            - {name: http, containerPort: 8080}
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: 50m, memory: 128Mi}
          volumeMounts:
            - {name: credentials, mountPath: /etc/plimsoll/credentials, readOnly: true}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
      # The only folder from which plimsoll reads the token, password and PEM files that its settings name.
      volumes:
        - name: credentials
          secret: {secretName: plimsoll-credentials, optional: true}
