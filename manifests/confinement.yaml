# RBAC can only allow or forbid a patch as a whole. These policies confine plimsoll's ServiceAccount to the
# fields that it needs, so that its token cannot change an image, a label or where pods are sent for admission.
# The policies match the ServiceAccount in whichever namespace plimsoll is installed.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: plimsoll-confinement
spec:
  failurePolicy: Fail
  matchConstraints:
    matchPolicy: Equivalent
    namespaceSelector: {}
    objectSelector: {}
    # A resize is a write to pods/resize, on which the API server itself allows no other change.
    resourceRules:
      - {operations: [UPDATE], apiGroups: [""], apiVersions: [v1], resources: [pods, nodes], scope: "*"}
  matchConditions:
    - name: plimsoll
      expression: request.userInfo.username.matches('^system:serviceaccount:[^:]+:plimsoll$')
  variables:
    - name: isNode
      expression: request.resource.resource == 'nodes'
    - name: annotations
      expression: object.metadata.?annotations.orValue({})
    - name: oldAnnotations
      expression: oldObject.metadata.?annotations.orValue({})
    - name: ownAnnotations
      expression: |-
        variables.isNode ? '^plimsoll[.]dev/scale-down$' : '^(plimsoll[.]dev/|vpaCpuStartupBoost/|vpaInPlaceUpdated$)'
    - name: ownTaints
      expression: "['DeletionCandidateOfClusterAutoscaler:PreferNoSchedule', 'ToBeDeletedByClusterAutoscaler:NoSchedule']"
    - name: spec
      expression: dyn(object.spec)
    - name: oldSpec
      expression: dyn(oldObject.spec)
    - name: labels
      expression: object.metadata.?labels.orValue({})
    - name: oldLabels
      expression: oldObject.metadata.?labels.orValue({})
    - name: owners
      expression: object.metadata.?ownerReferences.orValue([])
    - name: oldOwners
      expression: oldObject.metadata.?ownerReferences.orValue([])
    # A surge takes a pod out of its ReplicaSet and puts it back. The ReplicaSet's name is its Deployment's name and the
    # pod's hash. The pod's generateName, which the ReplicaSet has set, ties the pod to that name.
    - name: releasedFrom
      expression: |-
        variables.annotations[?'plimsoll.dev/released-from'].orValue(variables.oldAnnotations[?'plimsoll.dev/released-from'].orValue(''))
    - name: isSurge
      expression: |-
        !variables.isNode && variables.releasedFrom != '' && oldObject.metadata.?generateName.orValue('') == variables.releasedFrom + '-'
  validations:
    - message: plimsoll may not change labels, owners or finalizers, except to take a pod out of its ReplicaSet and to put it back
      expression: |-
        object.metadata.?finalizers == oldObject.metadata.?finalizers &&
        variables.oldLabels.all(key, key in variables.labels || variables.isSurge && key == 'pod-template-hash') &&
        variables.labels.all(key, key in variables.oldLabels ? variables.labels[key] == variables.oldLabels[key] :
          variables.isSurge && key == 'pod-template-hash' && variables.releasedFrom.endsWith('-' + variables.labels[key])) &&
        (variables.owners.filter(owner, !(owner in variables.oldOwners)) + variables.oldOwners.filter(owner, !(owner in variables.owners))).all(owner,
          variables.isSurge && owner.kind == 'Deployment' && !owner.?controller.orValue(false) && !owner.?blockOwnerDeletion.orValue(false))
    - message: plimsoll may change only its own annotations
      expression: |-
        variables.annotations.all(key, key.matches(variables.ownAnnotations) ||
          key in variables.oldAnnotations && variables.oldAnnotations[key] == variables.annotations[key]) &&
        variables.oldAnnotations.all(key, key.matches(variables.ownAnnotations) || key in variables.annotations)
    - message: plimsoll may change a pod's spec only by a resize
      expression: variables.isNode || object.spec == oldObject.spec
    - message: in a node's spec, plimsoll may change only the cordon and scale-down's two taints
      expression: |-
        !variables.isNode ||
        variables.spec.?providerID == variables.oldSpec.?providerID &&
        variables.spec.?podCIDRs == variables.oldSpec.?podCIDRs &&
        variables.spec.?taints.orValue([]).filter(taint, !(taint.key + ':' + taint.effect in variables.ownTaints)) ==
        variables.oldSpec.?taints.orValue([]).filter(taint, !(taint.key + ':' + taint.effect in variables.ownTaints))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: plimsoll-confinement
spec:
  policyName: plimsoll-confinement
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: plimsoll-vpa-confinement
spec:
  failurePolicy: Fail
  matchConstraints:
    matchPolicy: Equivalent
    namespaceSelector: {}
    objectSelector: {}
    resourceRules:
      - operations: [CREATE, UPDATE, DELETE]
        apiGroups: [autoscaling.k8s.io]
        apiVersions: ["*"]
        resources: [verticalpodautoscalers]
        scope: "*"
  matchConditions:
    - name: plimsoll
      expression: request.userInfo.username.matches('^system:serviceaccount:[^:]+:plimsoll$')
  variables:
    - name: generated
      expression: |-
        [object, oldObject].filter(vpa, vpa != null).map(vpa,
          vpa.metadata.name.startsWith('plimsoll-') && 'plimsoll.dev/generated-from' in vpa.metadata.?annotations.orValue({}))
  validations:
    - message: plimsoll may create, edit and delete only the VPAs that it generates
      expression: |-
        !(false in variables.generated) ||
        request.operation == 'UPDATE' && !(true in variables.generated) && object.spec == oldObject.spec
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: plimsoll-vpa-confinement
spec:
  policyName: plimsoll-vpa-confinement
  validationActions: [Deny]
---
# Whoever could point the mutating webhook at another server could change any new pod.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: plimsoll-webhook-confinement
spec:
  failurePolicy: Fail
  matchConstraints:
    matchPolicy: Equivalent
    namespaceSelector: {}
    objectSelector: {}
    resourceRules:
      - operations: [UPDATE]
        apiGroups: [admissionregistration.k8s.io]
        apiVersions: [v1]
        resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
        scope: "*"
  matchConditions:
    - name: plimsoll
      expression: request.userInfo.username.matches('^system:serviceaccount:[^:]+:plimsoll$')
  variables:
    - name: webhooks
      expression: object.?webhooks.orValue([])
    - name: oldWebhooks
      expression: oldObject.?webhooks.orValue([])
  validations:
    - message: plimsoll may not change a webhook configuration's labels, annotations, owners or finalizers
      expression: |-
        object.metadata.?labels == oldObject.metadata.?labels &&
        object.metadata.?annotations == oldObject.metadata.?annotations &&
        object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences &&
        object.metadata.?finalizers == oldObject.metadata.?finalizers
    - message: plimsoll may remove no webhook but its probe
      expression: |-
        variables.oldWebhooks.all(old, old.name == 'probe.plimsoll.dev' || variables.webhooks.exists(new, new.name == old.name))
    - message: plimsoll may not change which requests its webhooks get, or what happens if they fail
      expression: |-
        variables.webhooks.all(new, variables.oldWebhooks.exists(old, old.name == new.name &&
          old.?rules == new.?rules && old.?matchConditions == new.?matchConditions && old.matchPolicy == new.matchPolicy &&
          old.?namespaceSelector == new.?namespaceSelector && old.?objectSelector == new.?objectSelector &&
          dyn(old).?reinvocationPolicy == dyn(new).?reinvocationPolicy && old.sideEffects == new.sideEffects &&
          old.admissionReviewVersions == new.admissionReviewVersions &&
          old.failurePolicy == new.failurePolicy && old.timeoutSeconds == new.timeoutSeconds))
    - message: plimsoll may not point its webhooks elsewhere, except at the API server's own loopback address
      expression: |-
        variables.webhooks.all(new,
          new.clientConfig.?url.orValue('').matches('^https://(127[.]0[.]0[.]1|localhost|\\[::1\\]):[0-9]+/(mutate|validate)$') ||
          variables.oldWebhooks.exists(old,
            old.clientConfig.?service == new.clientConfig.?service && old.clientConfig.?url == new.clientConfig.?url))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: plimsoll-webhook-confinement
spec:
  policyName: plimsoll-webhook-confinement
  validationActions: [Deny]
