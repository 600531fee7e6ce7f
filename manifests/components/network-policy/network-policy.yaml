# The metrics name every workload and its size. With this, only pods in the namespace monitoring, or in one
# with the label plimsoll.dev/scrapes: "true", can read them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: plimsoll
  namespace: plimsoll
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: plimsoll
  policyTypes: [Ingress]
  ingress:
    # No selector can name the API server.
    - ports:
        - {port: webhook}
    - ports:
        - {port: http}
      from:
        - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}
        - namespaceSelector: {matchLabels: {plimsoll.dev/scrapes: "true"}}
