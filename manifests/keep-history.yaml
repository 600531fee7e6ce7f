# Deleting a CRD deletes every object of its kind: here each VPA and all its history. This refuses
# that, so that `kubectl delete -k manifests` removes everything else. Run it again to remove them too.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: plimsoll-keep-history
spec:
  failurePolicy: Ignore
  matchConstraints:
    resourceRules:
      - operations: [DELETE]
        apiGroups: [apiextensions.k8s.io]
        apiVersions: ["*"]
        resources: [customresourcedefinitions]
        resourceNames: [verticalpodautoscalers.autoscaling.k8s.io, verticalpodautoscalercheckpoints.autoscaling.k8s.io]
  validations:
    - expression: "false"
      reason: Forbidden
      message: this would delete every VPA or all their history. If you mean that, do it again once the policy plimsoll-keep-history is gone
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: plimsoll-keep-history
spec:
  policyName: plimsoll-keep-history
  validationActions: [Deny]
