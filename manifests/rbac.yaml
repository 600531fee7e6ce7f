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
  # plimsoll stands by while the upstream VPA or cluster-autoscaler is at work. It sees them by their
  # Leases, by the VPA's webhook, and by asking whether a pod of theirs has an autoscaler's rights.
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
  # The object itself holds the annotation plimsoll.dev/limit-evidence, and under upstream's CRDs before 1.0 the status.
  - apiGroups: [autoscaling.k8s.io]
    resources: [verticalpodautoscalers/status, verticalpodautoscalers]
    verbs: [patch]
  # It learns of node-pressure evictions from the kubelets' events, and of refused pods from the controllers'.
  # It runs without this rule.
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
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [list, watch]
  # It resizes pods in place, and records their written sizes in annotations. confinement.yaml allows no
  # other change to a pod.
  - apiGroups: [""]
    resources: [pods/resize, pods]
    verbs: [patch]
  # Whether a pod fits a node depends on these too.
  - apiGroups: [""]
    resources: [namespaces, persistentvolumeclaims, persistentvolumes]
    verbs: [list, watch]
  - apiGroups: [storage.k8s.io]
    resources: [storageclasses, csinodes, csidrivers, csistoragecapacities, volumeattachments]
    verbs: [list, watch]
  # The scaler reads Cluster API's groups and their templates, and changes their size.
  - apiGroups: [cluster.x-k8s.io]
    resources: [machinedeployments, machinesets, machinepools, machines]
    verbs: [list, watch]
  - apiGroups: [infrastructure.cluster.x-k8s.io]
    resources: ["*"]
    verbs: [get]
  - apiGroups: [cluster.x-k8s.io]
    resources: [machinedeployments/scale, machinesets/scale, machinepools/scale]
    verbs: [patch]
  # It marks a machine that never registered as the one to remove.
  - apiGroups: [cluster.x-k8s.io]
    resources: [machines]
    verbs: [patch]
  # Scale-down taints and cordons a node, and an externalgrpc server is told the one to remove.
  # confinement.yaml allows no other change to a node.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, patch]
  # cluster-autoscaler's two ConfigMaps, in whichever namespace the settings name.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [cluster-autoscaler-priority-expander]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [cluster-autoscaler-status]
    verbs: [list, watch, create, patch]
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
  # The leader publishes what it has learnt. The webhook's probe is a dry run of this.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [plimsoll-state]
    verbs: [create, patch]
  # The webhook's certificate, and no other Secret.
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [plimsoll-webhook-tls]
    verbs: [get, create, patch, update]
  # The election.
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
