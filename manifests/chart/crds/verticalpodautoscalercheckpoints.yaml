# This CRD has the same v1 fields as the upstream Vertical Pod Autoscaler's, so both programs work with either CRD.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: verticalpodautoscalercheckpoints.autoscaling.k8s.io
  annotations:
    argocd.argoproj.io/sync-options: Delete=false,Prune=false
    kustomize.toolkit.fluxcd.io/prune: disabled
    api-approved.kubernetes.io: https://github.com/kubernetes/kubernetes/pull/63797
spec:
  group: autoscaling.k8s.io
  scope: Namespaced
  names:
    kind: VerticalPodAutoscalerCheckpoint
    plural: verticalpodautoscalercheckpoints
    singular: verticalpodautoscalercheckpoint
    shortNames: [vpacheckpoint]
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          description: The saved usage history of one container of one VerticalPodAutoscaler.
          type: object
          properties:
            apiVersion: {type: string}
            kind: {type: string}
            metadata: {type: object}
            spec:
              type: object
              properties:
                vpaObjectName: {type: string}
                containerName: {type: string}
            status:
              type: object
              properties:
                version: {type: string}
                lastUpdateTime: &time {type: string, format: date-time, nullable: true}
                firstSampleStart: *time
                lastSampleStart: *time
                totalSamplesCount: {type: integer}
                cpuHistogram: &histogram
                  type: object
                  properties:
                    referenceTimestamp: *time
                    totalWeight: {type: number}
                    bucketWeights:
                      description: Relative weights by bucket index.
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                memoryHistogram: *histogram
    # This version is listed so that the CRD can replace an old CRD whose storedVersions still include it.
    - name: v1beta2
      served: false
      storage: false
      schema:
        openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}
