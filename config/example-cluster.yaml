# A small cluster to try `plimsoll plan -f` on. A real dump has more fields, which are ignored.
apiVersion: v1
kind: ConfigMap
metadata: {namespace: plimsoll, name: plimsoll-config}
data:
  config.yaml: |
    nodes:
      clusterApi: {enabled: true}
---
apiVersion: v1
kind: Node
metadata: {name: node-1}
status:
  allocatable: {cpu: 4, memory: 8Gi, pods: 110}
  conditions: [{type: Ready, status: "True"}]
---
# A node group at size 0.
apiVersion: cluster.x-k8s.io/v1beta1
kind: MachineDeployment
metadata:
  namespace: default
  name: workers
  annotations:
    cluster.x-k8s.io/cluster-api-autoscaler-node-group-max-size: "5"
    capacity.cluster-autoscaler.kubernetes.io/cpu: "4"
    capacity.cluster-autoscaler.kubernetes.io/memory: 16Gi
spec: {replicas: 0}
---
# Two pods that ask for far less than they use.
apiVersion: v1
kind: List
items:
  - apiVersion: apps/v1
    kind: Deployment
    metadata: {namespace: default, name: hamster}
    spec: &replicas
      replicas: 2
      template:
        spec: &hamster
          containers:
            - name: app
              resources:
                requests: {cpu: 100m, memory: 50Mi}
                limits: {memory: 100Mi}
  - apiVersion: apps/v1
    kind: ReplicaSet
    metadata:
      namespace: default
      name: hamster-6d4
      ownerReferences: [{apiVersion: apps/v1, kind: Deployment, name: hamster, controller: true}]
    spec: *replicas
  - &pod
    apiVersion: v1
    kind: Pod
    metadata:
      namespace: default
      name: hamster-6d4-a
      ownerReferences: &owner [{apiVersion: apps/v1, kind: ReplicaSet, name: hamster-6d4, controller: true}]
    spec: {<<: *hamster, nodeName: node-1}
    status:
      phase: Running
      conditions: [{type: Ready, status: "True"}]
  - <<: *pod
    metadata: {namespace: default, name: hamster-6d4-b, ownerReferences: *owner}
  - apiVersion: autoscaling.k8s.io/v1
    kind: VerticalPodAutoscaler
    metadata: {namespace: default, name: hamster}
    spec:
      targetRef: {apiVersion: apps/v1, kind: Deployment, name: hamster}
      updatePolicy: {updateMode: Recreate}
    status:
      recommendation:
        containerRecommendations:
          - containerName: app
            lowerBound: {cpu: 585m, memory: 250Mi}
            target: {cpu: 587m, memory: 250Mi}
            upperBound: {cpu: 1174m, memory: 500Mi}
---
# Pods that fit nowhere: two would fit a new node, and one is too large for any node.
apiVersion: v1
kind: List
items:
  - &pending
    apiVersion: v1
    kind: Pod
    metadata: {namespace: default, name: elephant-a}
    spec:
      containers: [{name: app, resources: {requests: {cpu: 3, memory: 12Gi}}}]
    status:
      conditions: [{type: PodScheduled, status: "False", reason: Unschedulable}]
  - <<: *pending
    metadata: {namespace: default, name: elephant-b}
  - <<: *pending
    metadata: {namespace: default, name: whale}
    spec:
      containers: [{name: app, resources: {requests: {cpu: 1, memory: 64Gi}}}]
