# Deleting a CRD deletes every object of its kind: here each VPA and all its history. This policy refuses
# the deletion of the two CRDs, and of a namespace that plimsoll may share with others. Its finalizer keeps the policy
# in force after `kubectl delete -k manifests`, so repeating that command is safe too.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: plimsoll-keep-history
  finalizers: [plimsoll.dev/keep-history]
  annotations:
    argocd.argoproj.io/sync-options: Delete=false,Prune=false
    kustomize.toolkit.fluxcd.io/prune: disabled
spec:
  failurePolicy: Ignore
  matchConstraints:
    matchPolicy: Equivalent
    namespaceSelector: {}
    objectSelector: {}
    resourceRules:
      - operations: [DELETE]
        apiGroups: [apiextensions.k8s.io]
        apiVersions: ["*"]
        resources: [customresourcedefinitions]
        scope: "*"
        resourceNames: [verticalpodautoscalers.autoscaling.k8s.io, verticalpodautoscalercheckpoints.autoscaling.k8s.io]
      - {operations: [DELETE], apiGroups: [""], apiVersions: [v1], resources: [namespaces], scope: "*"}
  validations:
    - expression: >-
        request.resource.resource != 'namespaces' || request.name == 'plimsoll' ||
        !('plimsoll.dev/keep-if-renamed' in oldObject.metadata.?annotations.orValue({}))
      reason: Forbidden
      message: this namespace may hold more than plimsoll. If you mean to delete it, first remove its annotation plimsoll.dev/keep-if-renamed
    - expression: request.resource.resource == 'namespaces'
      reason: Forbidden
      message: this would delete every VPA or all their history. If you mean that, first delete the ValidatingAdmissionPolicy plimsoll-keep-history and its finalizer
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: plimsoll-keep-history
  finalizers: [plimsoll.dev/keep-history]
  annotations:
    argocd.argoproj.io/sync-options: Delete=false,Prune=false
    kustomize.toolkit.fluxcd.io/prune: disabled
spec:
  policyName: plimsoll-keep-history
  validationActions: [Deny]
