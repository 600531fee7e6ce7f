# One object of every kind, with most of the fields that plimsoll reads. The tests in this folder damage these objects.
- apiVersion: v1
  kind: ConfigMap
  metadata: {namespace: plimsoll, name: plimsoll-state}
  data:
    state.json: |
      {"addableNodes": [{"group": "g", "labels": {"a": "b"}, "room": {"cpu": "8", "memory": "8Gi", "pods": "9"}}],
       "removals": {"unneeded": {"node-1": "2026-01-01T00:00:00Z"}, "lastAdded": "2025-12-31T00:00:00Z",
         "underWay": {"node-2": {"uid": "", "group": "g", "cause": "Empty", "stage": "Draining", "pods": 1,
           "began": "2026-01-01T00:00:00Z", "progressed": "2026-01-01T00:00:00Z"}}},
       "groups": {"MachineDeployment/shop/workers": {"grownFrom": 1, "missing": {"m": "2026-01-01T00:00:00Z"},
         "learnt": {"shape": "", "capacity": {"cpu": "8"}, "allocatable": {"cpu": "8", "memory": "8Gi"}, "staticPods": [{"cpu": "1"}]},
         "order": {"opened": "2026-01-01T00:00:00Z", "raised": "2026-01-01T00:00:00Z", "target": 2},
         "backoff": {"failed": "2025-12-31T23:00:00Z", "until": "2025-12-31T23:05:00Z", "setback": "TimedOut", "cause": ""}}}}
    updates.json: |
      {"vpas": {"shop/web": {"uid": "1", "generation": 1, "proven": "2026-01-01T00:00:00Z",
        "pauses": {"RoomTaken": {"until": "2026-01-01T00:00:00Z", "isOver": false, "count": 1, "evidence": "g"}},
        "trial": {"at": "2026-01-01T00:00:00Z", "container": "app", "resource": "cpu", "request": "50m", "pods": 2, "alike": 1},
        "underWay": {"at": "2026-01-01T00:00:00Z", "pods": 1}, "demand": {"pod": "web-1-a", "since": "2026-01-01T00:00:00Z"}}}}
- apiVersion: v1
  kind: ConfigMap
  metadata: {namespace: kube-system, name: cluster-autoscaler-priority-expander}
  data: {priorities: "10: ['.*workers']\n20: ['^pool.*']"}
- {apiVersion: v1, kind: Namespace, metadata: {name: shop, labels: {team: a}}}
- apiVersion: v1
  kind: Node
  metadata:
    name: node-1
    creationTimestamp: &time "2026-01-01T00:00:00Z"
    labels: {kubernetes.io/hostname: node-1, topology.kubernetes.io/zone: a, rank: "7"}
  spec: {providerID: "cloud://1", taints: [{key: soft, value: x, effect: PreferNoSchedule}]}
  status:
    allocatable: {cpu: 4, memory: 8Gi, pods: 110, example.com/gpu: 1}
    conditions: [&ready {type: Ready, status: "True", lastTransitionTime: *time}]
- apiVersion: cluster.x-k8s.io/v1beta1
  kind: MachineDeployment
  metadata:
    name: workers
    annotations:
      cluster.x-k8s.io/cluster-api-autoscaler-node-group-min-size: "0"
      cluster.x-k8s.io/cluster-api-autoscaler-node-group-max-size: "5"
      capacity.cluster-autoscaler.kubernetes.io/cpu: "16"
      capacity.cluster-autoscaler.kubernetes.io/memory: 64Gi
      capacity.cluster-autoscaler.kubernetes.io/maxPods: "30"
      capacity.cluster-autoscaler.kubernetes.io/gpu-type: example.com/gpu
      capacity.cluster-autoscaler.kubernetes.io/gpu-count: "2"
      capacity.cluster-autoscaler.kubernetes.io/labels: topology.kubernetes.io/zone=a,rank=9
      capacity.cluster-autoscaler.kubernetes.io/taints: soft=x:NoSchedule
      capacity.cluster-autoscaler.kubernetes.io/csi-driver: disk=4
  spec: {replicas: 1, template: {spec: {failureDomain: a}}}
- apiVersion: cluster.x-k8s.io/v1beta1
  kind: MachineSet
  metadata: {name: workers-1, ownerReferences: [{apiVersion: cluster.x-k8s.io/v1beta1, kind: MachineDeployment, name: workers, controller: true}]}
  spec: {replicas: 1}
- apiVersion: cluster.x-k8s.io/v1beta1
  kind: Machine
  metadata:
    name: m
    creationTimestamp: *time
    ownerReferences: [{apiVersion: cluster.x-k8s.io/v1beta1, kind: MachineSet, name: workers-1, controller: true}]
  status: {phase: Provisioning}
- apiVersion: cluster.x-k8s.io/v1beta1
  kind: MachinePool
  metadata: {name: pool, annotations: {cluster.x-k8s.io/cluster-api-autoscaler-node-group-max-size: "3"}}
  spec: {replicas: 1, providerIDList: ["cloud://1"]}
- apiVersion: apps/v1
  kind: Deployment
  metadata: {name: web, generation: 1}
  spec: &replicas
    replicas: 2
    minReadySeconds: 5
    strategy: {rollingUpdate: {maxSurge: 25%}}
    template:
      metadata: {labels: {app: web}}
      spec: &web
        priority: 1
        overhead: {cpu: 10m}
        tolerations: [{key: soft, operator: Exists}]
        initContainers: [{name: proxy, restartPolicy: Always, resources: {requests: {cpu: 10m}}}]
        containers:
          - name: app
            resources: &size {requests: {cpu: 100m, memory: 50Mi}, limits: {cpu: 1, memory: 100Mi}}
            resizePolicy: [{resourceName: memory, restartPolicy: RestartContainer}]
  status: {observedGeneration: 1, replicas: 2, updatedReplicas: 2, availableReplicas: 2}
- apiVersion: apps/v1
  kind: ReplicaSet
  metadata: {name: web-1, ownerReferences: [{apiVersion: apps/v1, kind: Deployment, name: web, controller: true}]}
  spec: *replicas
- {apiVersion: apps/v1, kind: StatefulSet, metadata: {name: db}, spec: {<<: *replicas, ordinals: {start: 1}, updateStrategy: {rollingUpdate: {partition: 1}}}}
- {apiVersion: apps/v1, kind: DaemonSet, metadata: {name: agent}, spec: *replicas, status: {desiredNumberScheduled: 1}}
- {apiVersion: batch/v1, kind: CronJob, metadata: {name: nightly}, spec: {jobTemplate: {spec: {parallelism: 2, completions: 3, template: {spec: *web}}}}}
- &pod
  apiVersion: v1
  kind: Pod
  metadata:
    name: web-1-a
    labels: {app: web}
    annotations:
      plimsoll.dev/original-resources: '{"app": {"requests": {"cpu": "80m"}, "limits": {"memory": null}}}'
    ownerReferences: &owner [{apiVersion: apps/v1, kind: ReplicaSet, name: web-1, controller: true}]
  spec: {<<: *web, nodeName: node-1}
  status:
    phase: Running
    startTime: *time
    conditions: [*ready]
    containerStatuses:
      - name: app
        resources: *size
        state: {running: {startedAt: *time}}
        lastState: {terminated: {reason: OOMKilled, startedAt: *time, finishedAt: *time}}
- <<: *pod
  metadata: {name: web-1-b, labels: {app: web}, ownerReferences: *owner, annotations: {vpaCpuStartupBoost/app: "{}"}}
- apiVersion: v1
  kind: Pod
  metadata: {name: db-1, labels: {app: db}, creationTimestamp: *time}
  spec:
    containers: [{name: app, resources: {requests: {cpu: 9, memory: 12Gi}}, ports: [{containerPort: 80, hostPort: 80}]}]
    tolerations: [{operator: Exists}]
    volumes: [{name: data, persistentVolumeClaim: {claimName: data}}]
    affinity:
      nodeAffinity:
        requiredDuringSchedulingIgnoredDuringExecution: {nodeSelectorTerms: [{matchExpressions: [{key: rank, operator: Gt, values: ["3"]}]}]}
      podAntiAffinity:
        requiredDuringSchedulingIgnoredDuringExecution: [{topologyKey: kubernetes.io/hostname, labelSelector: {matchLabels: {app: db}}}]
    topologySpreadConstraints:
      - {maxSkew: 1, minDomains: 1, topologyKey: topology.kubernetes.io/zone, whenUnsatisfiable: DoNotSchedule, labelSelector: {matchLabels: {app: db}}}
  status: {conditions: [{type: PodScheduled, status: "False", reason: Unschedulable, message: no room}]}
- {apiVersion: v1, kind: PersistentVolumeClaim, metadata: {name: data}, spec: {storageClassName: fast, resources: {requests: {storage: 1Gi}}}}
- {apiVersion: v1, kind: PersistentVolume, metadata: {name: spare}, spec: {storageClassName: fast, capacity: {storage: 1Mi}, csi: {driver: disk, volumeHandle: a}}}
- {apiVersion: storage.k8s.io/v1, kind: StorageClass, metadata: {name: fast}, provisioner: disk, volumeBindingMode: WaitForFirstConsumer}
- {apiVersion: storage.k8s.io/v1, kind: CSINode, metadata: {name: node-1}, spec: {drivers: [{name: disk, allocatable: {count: 2}}]}}
- {apiVersion: v1, kind: LimitRange, metadata: {name: r}, spec: {limits: [{type: Container, default: {cpu: 1}, min: {cpu: 1m}, max: {cpu: 20}, maxLimitRequestRatio: {cpu: 100}}]}}
- {apiVersion: v1, kind: ResourceQuota, metadata: {name: q}, spec: {hard: &quota {cpu: 40, limits.memory: 90Gi}}, status: {hard: *quota, used: {cpu: 10, limits.memory: 1Gi}}}
- apiVersion: policy/v1
  kind: PodDisruptionBudget
  metadata: {name: web}
  spec: {selector: {matchLabels: {app: web}}}
  status: {disruptionsAllowed: 1, currentHealthy: 2, desiredHealthy: 1}
- apiVersion: autoscaling/v2
  kind: HorizontalPodAutoscaler
  metadata: {name: db}
  spec:
    scaleTargetRef: {apiVersion: apps/v1, kind: StatefulSet, name: db}
    metrics: [{type: Resource, resource: {name: cpu, target: {type: Utilization, averageUtilization: 50}}}]
- apiVersion: v1
  kind: Event
  metadata: {name: e, annotations: {offending_containers: app, offending_containers_usage: 1Gi, starved_resource: memory}}
  involvedObject: {kind: Pod, namespace: shop, name: web-1-b}
  reason: Evicted
  lastTimestamp: *time
- apiVersion: autoscaling.k8s.io/v1
  kind: VerticalPodAutoscaler
  metadata: {name: web, uid: "1", generation: 1, annotations: {plimsoll.dev/memory-limit-policy: cap=8Gi}}
  spec:
    targetRef: {apiVersion: apps/v1, kind: Deployment, name: web}
    startupBoost: {cpu: {type: Factor, factor: 2, durationSeconds: 10}}
    updatePolicy: {updateMode: InPlaceOrRecreate, minReplicas: 1, evictAfterOOMSeconds: 60}
    resourcePolicy:
      containerPolicies:
        - {containerName: app, minAllowed: {cpu: 10m}, maxAllowed: {memory: 4Gi}, oomBumpUpRatio: "1.5", oomMinBumpUp: 1Mi, memoryAggregationIntervalSeconds: 60, memoryAggregationIntervalCount: 2}
  status:
    recommendation:
      containerRecommendations:
        - {containerName: app, lowerBound: {cpu: 585m, memory: 250Mi}, target: &target {cpu: 587m, memory: 250Mi}, uncappedTarget: *target, upperBound: {cpu: 1174m, memory: 500Mi}}
- apiVersion: autoscaling.k8s.io/v1
  kind: VerticalPodAutoscalerCheckpoint
  metadata:
    name: web-app
    annotations:
      plimsoll.dev/open-windows: |
        {"of": "2026-01-01T00:00:00Z", "pods": {"web-1-a": {"end": 1767225700, "peak": 5000, "usage": 4000}},
         "floor": {"bytes": 9000, "since": 1767225600}, "outage": {"start": 1767220000, "end": 1767225000}}
  spec: {vpaObjectName: web, containerName: app}
  status:
    version: v3
    lastUpdateTime: *time
    firstSampleStart: "2025-12-30T00:00:00Z"
    lastSampleStart: *time
    totalSamplesCount: 99
    cpuHistogram: &histogram {referenceTimestamp: *time, bucketWeights: {"3": 10000, "30": 5}, totalWeight: 12.5}
    memoryHistogram: *histogram
- apiVersion: metrics.k8s.io/v1beta1
  kind: PodMetrics
  metadata: {name: web-1-a}
  timestamp: "2026-01-01T00:02:00Z"
  containers: [{name: app, usage: {cpu: 500000000n, memory: 40960Ki}}]
