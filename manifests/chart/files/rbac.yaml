apiVersion: v1
kind: ServiceAccount
metadata:
  name: plimsoll
  namespace: plimsoll
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: plimsoll
rules:
  # plimsoll caches pods, nodes, the controllers that own pods, and the VPAs themselves.
  - apiGroups: [""]
    resources: [pods, nodes, replicationcontrollers]
    verbs: [list, watch]
  - apiGroups: [apps]
    resources: [deployments, replicasets, statefulsets, daemonsets]
    verbs: [list, watch]
  - apiGroups: [batch]
    resources: [jobs, cronjobs]
    verbs: [list, watch]
  - apiGroups: [autoscaling.k8s.io]
    resources: [verticalpodautoscalers]
    verbs: [list, watch]
  # A VPA may target any custom resource that has a scale subresource, and scale-down drains such a resource's pods.
  - apiGroups: ["*"]
    resources: ["*/scale"]
    verbs: [get]
  # A request that an HPA scales on is left alone.
  - apiGroups: [autoscaling]
    resources: [horizontalpodautoscalers]
    verbs: [list, watch]
  # plimsoll yields while the upstream VPA or cluster-autoscaler is active. It detects them by their Leases,
  # by the VPA's webhook configuration, and by checking whether their pods have an autoscaler's permissions.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [vpa-admission-controller, cluster-autoscaler]
    verbs: [list, watch]
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    verbs: [list, watch]
  - apiGroups: [authorization.k8s.io]
    resources: [subjectaccessreviews]
    verbs: [create]
  # A pod's new size must satisfy its namespace's LimitRanges and ResourceQuotas.
  - apiGroups: [""]
    resources: [limitranges, resourcequotas]
    verbs: [list, watch]
  # The recommender reads usage and publishes its result.
  - apiGroups: [metrics.k8s.io]
    resources: [pods]
    verbs: [list]
  - apiGroups: [external.metrics.k8s.io]
    resources: ["*"]
    verbs: [list]
  # The VPA object itself is patched for the annotation plimsoll.dev/limit-evidence, and for the status under
  # upstream's CRDs before 1.0, which have no status subresource.
  - apiGroups: [autoscaling.k8s.io]
    resources: [verticalpodautoscalers/status, verticalpodautoscalers]
    verbs: [patch]
  # The label plimsoll.dev/mode and the setting rules generate VPAs. confinement.yaml protects every other VPA.
  - apiGroups: [autoscaling.k8s.io]
    resources: [verticalpodautoscalers]
    verbs: [create, delete]
  # Events reveal node-pressure evictions, and pods that a controller could not create. This rule is optional.
  - apiGroups: [""]
    resources: [events]
    verbs: [list, watch]
  # The recommender saves usage history in checkpoints, and deletes the checkpoints of VPAs that are gone.
  - apiGroups: [autoscaling.k8s.io]
    resources: [verticalpodautoscalercheckpoints]
    verbs: [get, list, create, update, delete]
  # The daemon keeps caBundle up to date in its own two webhook configurations.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
    resourceNames: [plimsoll]
    verbs: [get, patch]
  # The updater uses the Eviction API, so PodDisruptionBudgets apply. plimsoll cannot delete or create a pod.
  - apiGroups: [""]
    resources: [pods/eviction]
    verbs: [create]
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [list, watch]
  # A surge is not used if a Service or a NetworkPolicy selects the pod by its pod-template-hash.
  - apiGroups: [""]
    resources: [services]
    verbs: [list, watch]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [list, watch]
  # The updater resizes pods in place, records their original sizes in annotations, and in a surge takes a pod
  # out of its ReplicaSet. confinement.yaml allows no other change to a pod.
  - apiGroups: [""]
    resources: [pods/resize, pods]
    verbs: [patch]
  # Whether a pod fits a node also depends on namespace labels and on storage.
  - apiGroups: [""]
    resources: [namespaces, persistentvolumeclaims, persistentvolumes]
    verbs: [list, watch]
  - apiGroups: [storage.k8s.io]
    resources: [storageclasses, csinodes, csidrivers, csistoragecapacities, volumeattachments]
    verbs: [list, watch]
  # Without this rule, plimsoll moves no pod that has resource claims, and adds no node for such a pod.
  - apiGroups: [resource.k8s.io]
    resources: [deviceclasses, resourceslices, resourceclaims, resourceclaimtemplates]
    verbs: [list, watch]
  # The scaler reads Cluster API's groups and their templates, and changes their size.
  - apiGroups: [cluster.x-k8s.io]
    resources: [machinedeployments, machinesets, machinepools, machines]
    verbs: [list, watch]
  - apiGroups: [infrastructure.cluster.x-k8s.io, vmware.infrastructure.cluster.x-k8s.io]
    resources: ["*"]
    verbs: [get]
  - apiGroups: [cluster.x-k8s.io]
    resources: [machinedeployments/scale, machinesets/scale, machinepools/scale]
    verbs: [patch]
  # The scaler keeps room for CapacityBuffers and ProvisioningRequests. These four rules are optional.
  - apiGroups: [autoscaling.x-k8s.io]
    resources: [capacitybuffers, provisioningrequests]
    verbs: [list, watch]
  - apiGroups: [autoscaling.x-k8s.io]
    resources: [capacitybuffers/status, provisioningrequests/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [podtemplates]
    verbs: [list, watch]
  - apiGroups: [node.k8s.io]
    resources: [runtimeclasses]
    verbs: [list, watch]
  # The scaler annotates the Machine that Cluster API is to delete, in a scale-down or after a failed scale-up.
  - apiGroups: [cluster.x-k8s.io]
    resources: [machines]
    verbs: [patch]
  # Scale-down taints and cordons a node, and reads the node to describe it to an externalgrpc server.
  # confinement.yaml allows no other change to a node.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, patch]
  # Scale-down evicts no pod whose replacement would be refused for lack of one of these. This rule and the next are
  # optional.
  - apiGroups: [""]
    resources: [serviceaccounts]
    verbs: [list, watch]
  - apiGroups: [scheduling.k8s.io]
    resources: [priorityclasses]
    verbs: [list, watch]
  # cluster-autoscaler's two ConfigMaps, in whichever namespace the settings name.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [cluster-autoscaler-priority-expander]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [cluster-autoscaler-status]
    verbs: [list, watch, create, patch]
  # plimsoll reports its decisions as events.
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: plimsoll
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: plimsoll}
subjects:
  - {kind: ServiceAccount, name: plimsoll, namespace: plimsoll}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: plimsoll
  namespace: plimsoll
rules:
  # The daemon watches its settings in plimsoll-config, and the leader's state in plimsoll-state.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [list, watch]
  # The leader saves its state, and the history of its changes. The webhook's probe is a dry-run write of the state.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [plimsoll-state, plimsoll-history]
    verbs: [create, patch]
  # The short-lived token that the leader sends to kubelets.
  - apiGroups: [""]
    resources: [serviceaccounts/token]
    resourceNames: [plimsoll-kubelet-reader]
    verbs: [create]
  # The webhook's certificate, and no other Secret.
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [plimsoll-webhook-tls]
    verbs: [get, create, patch, update]
  # The replicas elect a leader with this Lease.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [plimsoll]
    verbs: [get, create, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: plimsoll
  namespace: plimsoll
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: plimsoll}
subjects:
  - {kind: ServiceAccount, name: plimsoll, namespace: plimsoll}
---
# A node could reuse the token that it is sent, so this account may do nothing but read kubelets' metrics.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: plimsoll-kubelet-reader
  namespace: plimsoll
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: plimsoll-kubelet-reader
rules:
  - apiGroups: [""]
    resources: [nodes/metrics]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: plimsoll-kubelet-reader
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: plimsoll-kubelet-reader}
subjects:
  - {kind: ServiceAccount, name: plimsoll-kubelet-reader, namespace: plimsoll}
