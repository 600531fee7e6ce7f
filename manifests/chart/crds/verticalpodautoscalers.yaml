# This CRD has the same v1 fields as the upstream Vertical Pod Autoscaler's, so both programs work with either CRD.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: verticalpodautoscalers.autoscaling.k8s.io
  annotations:
    argocd.argoproj.io/sync-options: Delete=false,Prune=false
    kustomize.toolkit.fluxcd.io/prune: disabled
    api-approved.kubernetes.io: https://github.com/kubernetes/kubernetes/pull/63797
spec:
  group: autoscaling.k8s.io
  scope: Namespaced
  names:
    kind: VerticalPodAutoscaler
    plural: verticalpodautoscalers
    singular: verticalpodautoscaler
    shortNames: [vpa]
  versions:
    - name: v1
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns:
        - {name: Mode, type: string, jsonPath: .spec.updatePolicy.updateMode}
        - {name: CPU, type: string, jsonPath: ".status.recommendation.containerRecommendations[0].target.cpu"}
        - {name: Mem, type: string, jsonPath: ".status.recommendation.containerRecommendations[0].target.memory"}
        - {name: Provided, type: string, jsonPath: ".status.conditions[?(@.type=='RecommendationProvided')].status"}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
        - {name: MinReplicas, type: integer, priority: 1, jsonPath: .spec.updatePolicy.minReplicas}
        - {name: OOMSeconds, type: integer, priority: 1, jsonPath: .spec.updatePolicy.evictAfterOOMSeconds}
      schema:
        openAPIV3Schema:
          description: Asks for a workload's containers to be sized by what they use.
          type: object
          required: [spec]
          properties:
            apiVersion: {type: string}
            kind: {type: string}
            metadata: {type: object}
            spec:
              type: object
              required: [targetRef]
              properties:
                targetRef:
                  description: The controller, in this namespace, whose pods are sized.
                  type: object
                  x-kubernetes-map-type: atomic
                  required: [kind, name]
                  properties:
                    apiVersion: {type: string}
                    kind: {type: string}
                    name: {type: string}
                recommenders:
                  description: At most one recommender to write the status. None means the one named "default".
                  type: array
                  items:
                    type: object
                    required: [name]
                    properties:
                      name: {type: string}
                updatePolicy:
                  description: Whether and when running pods are changed.
                  type: object
                  properties:
                    updateMode:
                      description: >-
                        "Off" only recommends. Initial sizes new pods. Recreate, the default, also evicts running
                        ones; Auto is its deprecated name. The InPlace modes prefer or require a resize without one.
                      type: string
                      enum: ["Off", Initial, Recreate, InPlaceOrRecreate, InPlace, Auto]
                    minReplicas:
                      description: With fewer live pods than this, none is evicted.
                      type: integer
                      format: int32
                    evictAfterOOMSeconds:
                      description: A container killed for memory within this time of starting is updated at once.
                      type: integer
                      format: int32
                      minimum: 1
                    evictionRequirements:
                      description: A pod is evicted only if one of its containers meets all of these.
                      type: array
                      items:
                        type: object
                        required: [changeRequirement, resources]
                        properties:
                          resources: {type: array, items: {type: string}}
                          changeRequirement: {type: string, enum: [TargetHigherThanRequests, TargetLowerThanRequests]}
                startupBoost: &startupBoost
                  description: Extra CPU for a container while it starts.
                  type: object
                  properties:
                    cpu:
                      type: object
                      required: [type]
                      properties:
                        type:
                          description: Factor multiplies the request; Quantity adds to it.
                          type: string
                          enum: [Factor, Quantity]
                        factor: {type: integer, format: int32}
                        quantity: &quantity
                          anyOf: [{type: integer}, {type: string}]
                          pattern: '^[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+))?$'
                          x-kubernetes-int-or-string: true
                        durationSeconds:
                          description: How long the boost lasts once the pod is Ready.
                          type: integer
                          format: int32
                      x-kubernetes-validations:
                        - rule: (self.type == 'Factor') == has(self.factor)
                          message: set factor when type is Factor, and only then
                        - rule: (self.type == 'Quantity') == has(self.quantity)
                          message: set quantity when type is Quantity, and only then
                resourcePolicy:
                  type: object
                  properties:
                    containerPolicies:
                      description: A container takes the first entry with its name, or else the entry named "*".
                      type: array
                      items:
                        type: object
                        properties:
                          containerName: {type: string}
                          mode:
                            description: '"Off" leaves the container as it is written.'
                            type: string
                            enum: [Auto, "Off"]
                          minAllowed: &resources
                            type: object
                            additionalProperties: *quantity
                          maxAllowed: *resources
                          controlledResources:
                            description: Which of cpu and memory to size. Both by default.
                            type: array
                            items: {type: string}
                          controlledValues:
                            description: Whether limits move with requests, as they do by default.
                            type: string
                            enum: [RequestsAndLimits, RequestsOnly]
                          startupBoost: *startupBoost
                          oomBumpUpRatio: *quantity
                          oomMinBumpUp: *quantity
                          memoryAggregationIntervalSeconds: {type: integer, format: int32, minimum: 1}
                          memoryAggregationIntervalCount: {type: integer, format: int64, minimum: 1}
            status:
              type: object
              properties:
                observedGeneration: {type: integer, format: int64, minimum: 0}
                recommendation:
                  type: object
                  properties:
                    containerRecommendations:
                      description: >-
                        New pods get target. A request outside lowerBound and upperBound is worth changing.
                        uncappedTarget is the need before any policy.
                      type: array
                      items:
                        type: object
                        required: [target]
                        properties:
                          containerName: {type: string}
                          target: *resources
                          lowerBound: *resources
                          upperBound: *resources
                          uncappedTarget: *resources
                conditions:
                  type: array
                  items:
                    type: object
                    required: [status, type]
                    properties:
                      type: {type: string}
                      status: {type: string}
                      reason: {type: string}
                      message: {type: string}
                      lastTransitionTime: {type: string, format: date-time}
                      observedGeneration: {type: integer, format: int64, minimum: 0}
    # This version is listed so that the CRD can replace an old CRD whose storedVersions still include it.
    - name: v1beta2
      served: false
      storage: false
      schema:
        openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}
