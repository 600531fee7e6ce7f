apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

configMapGenerator:
  - name: plimsoll-dashboard
    namespace: plimsoll
    files: [plimsoll.json]
    options:
      disableNameSuffixHash: true
      labels: {grafana_dashboard: "1"}
