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
  # The cache: pods, nodes, the controllers that own pods, and the VPAs themselves.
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
  # A VPA may target any custom resource that scales.
  - apiGroups: ["*"]
    resources: ["*/scale"]
    verbs: [get]
  # A request that an HPA scales on is left alone.
  - apiGroups: [autoscaling]
    resources: [horizontalpodautoscalers]
    verbs: [list, watch]
  # While the upstream VPA renews this, plimsoll only watches.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [vpa-admission-controller]
    verbs: [list, watch]
  # Sizing keeps within these.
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
  # Upstream's CRDs before 1.0 keep the status on the object itself.
  - apiGroups: [autoscaling.k8s.io]
    resources: [verticalpodautoscalers/status, verticalpodautoscalers]
    verbs: [patch]
  # It learns of node-pressure evictions from the kubelets' events.
  - apiGroups: [""]
    resources: [events]
    verbs: [list, watch]
  # It keeps its history in checkpoints, and deletes those of VPAs that are gone.
  - apiGroups: [autoscaling.k8s.io]
    resources: [verticalpodautoscalercheckpoints]
    verbs: [get, list, create, update, delete]
  # The webhook keeps its own two registrations trusting its certificate.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
    resourceNames: [plimsoll]
    verbs: [get, patch]
  # The updater evicts, so PodDisruptionBudgets apply. It cannot delete or create a pod.
  - apiGroups: [""]
    resources: [pods/eviction]
    verbs: [create]
  # The scaler reads Cluster API's groups and changes their size, nothing else.
  - apiGroups: [cluster.x-k8s.io]
    resources: [machinedeployments, machinesets, machines]
    verbs: [list, watch]
  - apiGroups: [cluster.x-k8s.io]
    resources: [machinedeployments/scale]
    verbs: [patch]
  # Every actor gives its reasons.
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
  # The settings.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [list, watch]
  # The scaler publishes the nodes that it can add.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [plimsoll-state]
    verbs: [patch]
  # The webhook's certificate, and no other Secret.
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [plimsoll-webhook-tls]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: plimsoll
  namespace: plimsoll
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: plimsoll}
subjects:
  - {kind: ServiceAccount, name: plimsoll, namespace: plimsoll}
