# The metrics name every workload and its size. With this policy, only pods in the namespace monitoring, or in
# a namespace with the label plimsoll.dev/scrapes: "true", can read the metrics.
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
    # The webhook's port stays open to all, because no selector can name the API server.
    - ports:
        - {port: webhook}
    - ports:
        - {port: http}
      from:
        - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}
        - namespaceSelector: {matchLabels: {plimsoll.dev/scrapes: "true"}}
