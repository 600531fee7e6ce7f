# The webhooks fail open: while plimsoll is down or slow, objects are admitted as they are.
# Rules spell out their default scope, or a server-side apply would conflict with an earlier plain one.
# The daemon fills in caBundle. `url: null` clears the address that `--webhook-url` registers.
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: plimsoll
webhooks:
  - name: pods.plimsoll.dev
    clientConfig:
      service: {namespace: plimsoll, name: plimsoll, path: /mutate}
      url: null
    rules:
      - {operations: [CREATE], apiGroups: [""], apiVersions: [v1], resources: [pods], scope: "*"}
    # The daemon's own pods must never wait for the daemon.
    objectSelector:
      matchExpressions:
        - {key: app.kubernetes.io/name, operator: NotIn, values: [plimsoll]}
    # The webhook is called again if a later webhook changes the pod, so that injected sidecars are sized and counted.
    reinvocationPolicy: IfNeeded
    failurePolicy: Ignore
    timeoutSeconds: 3
    sideEffects: None
    admissionReviewVersions: [v1]
  # The leader sends a dry-run write through this webhook, to check that the API server reaches the daemon.
  # The daemon keeps this clientConfig the same as the one above.
  - name: probe.plimsoll.dev
    clientConfig:
      service: {namespace: plimsoll, name: plimsoll, path: /mutate}
      url: null
    rules:
      - {operations: [CREATE, UPDATE], apiGroups: [""], apiVersions: [v1], resources: [configmaps], scope: "*"}
    objectSelector:
      matchLabels: {plimsoll.dev/probe: asked}
    failurePolicy: Ignore
    timeoutSeconds: 3
    sideEffects: None
    admissionReviewVersions: [v1]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: plimsoll
webhooks:
  - name: verticalpodautoscalers.plimsoll.dev
    clientConfig:
      service: {namespace: plimsoll, name: plimsoll, path: /validate}
      url: null
    rules:
      - operations: [CREATE, UPDATE]
        apiGroups: [autoscaling.k8s.io]
        apiVersions: [v1]
        resources: [verticalpodautoscalers]
        scope: "*"
    failurePolicy: Ignore
    timeoutSeconds: 3
    sideEffects: None
    admissionReviewVersions: [v1]
