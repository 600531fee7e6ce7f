# Leaves the Namespace object out, for an install into a namespace that something else owns.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

patches:
  - patch: |
      apiVersion: v1
      kind: Namespace
      metadata: {name: plimsoll}
      $patch: delete
