apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
clientConnection: {kubeconfig: /etc/kubeconfig}
mode: nftables
# The API server runs on no node, so replies must return through the node that forwarded its request.
nftables: {masqueradeAll: true}
# The defaults of these two would change settings of the whole machine.
oomScoreAdj: 0
conntrack: {maxPerCore: 0}
