# The daemon's settings, such as {dryRun: true}. `plimsoll config defaults` prints them all.
# Helm reads a bare Off as false, so write mode: "Off".
settings: {}

image:
  repository: plimsoll
  # Empty means the chart's appVersion.
  tag: ""
  # Such as sha256:…. A digest is used instead of the tag.
  digest: ""
imagePullSecrets: []

replicas: 2
# Request 5 MiB for every 1,000 pods in the cluster. Set no CPU limit, since throttling would delay admissions.
resources:
  requests: {cpu: 50m, memory: 128Mi}
nodeSelector:
  kubernetes.io/os: linux
tolerations: []
podAnnotations: {}
podLabels: {}
# Further environment variables, such as HTTPS_PROXY.
env: []

serviceAccount:
  # Such as eks.amazonaws.com/role-arn.
  annotations: {}

# The Secret that holds the token, password and PEM files that the settings name. It need not exist.
credentialsSecret: plimsoll-credentials

# A private GKE cluster lets its control plane reach only 443 and 10250. On Fargate, or on the host's network, the
# kubelet has that port, so choose another.
webhookPort: 10250
# For metrics and probes.
httpPort: 8080
# For a cluster whose control plane cannot reach the pods' network.
hostNetwork: false

# These two need the Prometheus Operator. The labels are for its selectors, such as {release: kube-prometheus-stack}.
serviceMonitor:
  enabled: false
  labels: {}
alerts:
  enabled: false
  labels: {}
# Needs a Grafana that loads labelled ConfigMaps.
grafanaDashboard:
  enabled: false
# Lets only the namespace monitoring, and those with the label plimsoll.dev/scrapes: "true", read the metrics.
networkPolicy:
  enabled: false
