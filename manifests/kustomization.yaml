apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  # To keep CRDs that something else owns, take out the next two lines.
  - crds/verticalpodautoscalers.yaml
  - crds/verticalpodautoscalercheckpoints.yaml
  - keep-history.yaml
  - daemon.yaml
  - rbac.yaml
  - confinement.yaml
  - webhooks.yaml

# service-monitor and alerts need the Prometheus Operator. grafana needs a Grafana that loads labelled ConfigMaps.
# components:
#   - components/service-monitor
#   - components/alerts
#   - components/grafana
#   - components/network-policy

# No image is published. Build the Dockerfile, push it where your cluster can pull, and name it here.
images:
  - name: plimsoll
    newName: plimsoll
    newTag: 0.1.0
