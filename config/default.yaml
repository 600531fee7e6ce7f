# Every setting, at its default. All are optional.
#
# Put your own under the key config.yaml of the ConfigMap plimsoll-config, or in a file for --config.
# Edits apply without a restart. Durations read like 90s, 12h or 8d; quantities as in Kubernetes.

# true: recommend and report, but patch, evict, resize and scale nothing.
dryRun: false
# While the upstream VPA's programs run, write no status or checkpoint and change no pod.
yieldToUpstream: true
# VPAs and pods are left alone outside these namespaces. An empty include means all.
namespaces:
  include: []
  exclude: []

recommender:
  # How often usage is sampled and each VPA's status is refreshed.
  interval: 1m
  # classic gives the Vertical Pod Autoscaler's numbers. adaptive leaves less idle; see docs/models.md.
  # The annotation plimsoll.dev/model on a VPA overrides this.
  model: classic
  # With less history than this a VPA reports LowConfidence, and none of its pods gets less than is
  # written or is evicted to shrink.
  minHistory: 1h
  # History is saved at least this often, and on SIGTERM. A crash loses at most this much of it.
  checkpointInterval: 10m
  # The checkpoints of a deleted VPA are kept this long, in case it is created again.
  keepOrphansFor: 1h
  # The pace of status and checkpoint writes. The last checkpoints, on SIGTERM, are not held back.
  writesPerSecond: 200
  # The name that a VPA gives in spec.recommenders to choose plimsoll. A VPA that names none means "default".
  name: default
  # Added to every estimate of classic, as a fraction of it. Under adaptive, only memory limits get it.
  marginFraction: 0.15
  # Each container contributes one memory peak per window of this length.
  memoryWindow: 24h
  # For this many windows, an OOM kill holds the memory target up and a removed container's history is kept.
  memoryWindowCount: 8
  # An OOM kill counts as usage of this many times the request or the peak, and at least this much more.
  # A VPA's container policy can override all four of these.
  oomBumpUpRatio: 1.2
  oomMinBumpUp: 100Mi
  # Heed the annotation vpa-post-processor.kubernetes.io/CONTAINER_integerCPU, which asks for whole cores.
  integerCpu: true
  # Round memory to two decimals of its largest unit, as upstream's deprecated flag does. Prefer roundUpTo.
  humanizeMemory: false
  cpu:
    # The percentiles of usage behind lowerBound, target and upperBound.
    lowerPercentile: 0.5
    targetPercentile: 0.9
    upperPercentile: 0.95
    # The least that a pod is recommended, shared equally among its containers.
    podMinimum: 25m
    # The most that a container is recommended if its VPA has no maxAllowed. 0 is no limit.
    containerMaximum: 0
    # Recommendations are rounded up to a multiple of this. 0 leaves them as they are.
    roundUpTo: 0
    # A sample counts half as much as one that is this much newer.
    halfLife: 24h
    # With this much history the upper bound is twice its percentile; it narrows as history grows.
    confidenceInterval: 24h
  memory:
    lowerPercentile: 0.5
    targetPercentile: 0.9
    upperPercentile: 0.95
    podMinimum: 250Mi
    containerMaximum: 0
    roundUpTo: 0
    halfLife: 24h
    confidenceInterval: 24h
  # Usage that the checkpoints lack is loaded from here. The defaults suit kube-prometheus.
  prometheus:
    # Such as http://prometheus-k8s.monitoring:9090. Empty loads nothing.
    url: ""
    # How far back to look, and how finely.
    length: 8d
    step: 5m
    # For each query.
    timeout: 1m
    # A counter of CPU seconds and a gauge of bytes.
    series:
      cpu: container_cpu_usage_seconds_total
      memory: container_memory_working_set_bytes
    # PromQL to narrow both, such as 'cluster="prod", job="kubelet"'.
    matchers: ""
    # The labels that say whose usage a series is.
    labels:
      namespace: namespace
      pod: pod
      container: container
    # Files in plimsoll's pod, read afresh for each load.
    bearerTokenFile: ""
    username: ""
    passwordFile: ""
    # PEM certificates to trust instead of the system's.
    caFile: ""
    insecureSkipVerify: false
    # For Mimir, Cortex or Thanos.
    tenant: ""
    tenantHeader: X-Scope-OrgID
  # Take live samples from external.metrics.k8s.io instead of metrics.k8s.io.
  externalMetrics:
    enabled: false
    # The metrics that give cores and bytes. One may be left empty.
    series:
      cpu: ""
      memory: ""
    # The label that names the container. The label pod names the pod.
    containerLabel: name

sizing:
  # How a limit follows its request. The annotations plimsoll.dev/cpu-limit-policy and
  # plimsoll.dev/memory-limit-policy on a VPA override these.
  #   ratio     keep the written ratio of limit to request
  #   floor     the ratio, but never below the written limit
  #   cap       the ratio, but never above the written limit
  #   cap=8Gi   the ratio, but never above this quantity
  limitPolicy:
    cpu: ratio
    memory: ratio
  # The highest CPU request that a start-up boost may give. 0 is no limit.
  maxCpuBoost: 0

updater:
  # How often running pods are compared with their recommendation.
  interval: 1m
  # A pod within its bounds gets a new size only when it has run for minPodAge and its requests would
  # change by changeThreshold, a fraction summed over CPU and memory.
  minPodAge: 12h
  changeThreshold: 0.1
  # A container that is OOM-killed this soon after its start gets more memory without that wait.
  # A VPA's updatePolicy.evictAfterOOMSeconds overrides it.
  quickOom: 10m
  # The next six limit disruptions: evictions, and resizes that restart a container.
  # A workload with fewer live pods is never disrupted. A VPA's updatePolicy.minReplicas overrides it.
  minReplicas: 2
  # The fraction of a workload's replicas that may be unavailable at once. One always may, if all are Ready.
  evictionTolerance: 0.5
  # How many disrupted pods the whole cluster may be waiting for. 0 is no limit.
  maxDisruptions: 25
  # A Job's pod loses its work when it is disrupted.
  evictJobPods: false
  # Outside them, if any, only a quick OOM kill or a stranded pod is worth a disruption:
  # [{days: [Sat, Sun], from: "22:00", to: "04:00"}].
  # Without days a window opens daily, and it may run past midnight.
  windows: []
  timeZone: UTC
  # For evictions, and separately for resizes. 0 a second, or less, is no limit.
  rateLimit:
    perSecond: 0
    burst: 1
  # How long a resize may be deferred or failing, or else unfinished, before InPlaceOrRecreate evicts.
  resizeTimeouts:
    deferred: 5m
    inProgress: 1h

nodes:
  # How often pending pods are reviewed. A newly unschedulable pod, or a change to a node or a group,
  # also wakes the scaler at once.
  interval: 10s
  # No node is added beyond these totals of the whole cluster, nodes on their way included. 0 is no limit.
  maxNodesTotal: 0
  maxCoresTotal: 0
  maxMemoryTotal: 0
  # By resource, such as {nvidia.com/gpu: 16}. Here 0 allows none.
  maxGpusTotal: {}
  # How groups are ranked; each breaks the ties of the one before.
  # priority, least-waste, most-pods, least-nodes or random.
  expanders: [priority, least-waste]
  # Regular expressions for the ids of groups, by priority, such as {50: [spot], 10: [".*"]}. The highest
  # wins. If this is empty, the ConfigMap cluster-autoscaler-priority-expander is read.
  priorities: {}
  # Share new nodes among groups that differ only in their zone, and in these labels.
  balanceSimilarGroups: true
  balancingIgnoredLabels: []
  # Raise a group to its minimum size even without pending pods.
  enforceMinSize: false
  # Pods below this priority get no node, and the room that they hold counts as free.
  expendablePriorityCutoff: -10
  # Pods younger than this get no node yet.
  newPodDelay: 0s
  # Schedulers that filter as the default one does. Pods of any other get no node.
  otherSchedulers: []
  # The least that a kubelet is taken to keep back, in a group of which no node has been seen.
  reserved:
    cpu: 0
    memory: 0
  # Keys, or their beginnings, beyond the well-known ones: of taints that a node has until it has
  # started, and of taints that say nothing about a group's next node.
  startupTaints: []
  statusTaints: []
  # How long a machine may take to register, and its node then to start.
  maxProvisionTime: 15m
  maxStartupTime: 15m
  # After a failure a group rests for initial, doubling up to max, until it goes resetAfter without one.
  backoff:
    initial: 5m
    max: 30m
    resetAfter: 3h
  # A group, or the cluster, does not grow while its unready nodes pass both of these.
  unhealthyBeyond:
    unreadyNodes: 3
    unreadyFraction: 0.45
  # Holds the ConfigMaps cluster-autoscaler-status and cluster-autoscaler-priority-expander.
  configMapNamespace: kube-system
  writeStatus: true
  # Grow the MachineDeployments, MachineSets and MachinePools that carry cluster-autoscaler's size annotations.
  clusterApi:
    enabled: false
    # A file in plimsoll's pod, for a separate management cluster.
    kubeconfig: ""
    # A group must match one of these, if there are any: [{namespace: fleet, clusterName: prod, labels: {a: b}}].
    discovery: []
  # No pod grows past the largest node that exists or that plimsoll can add. If something else adds
  # nodes, such as Karpenter, enable this and give the room on its largest, after DaemonSets.
  otherAutoscaler:
    enabled: false
    largestNode:
      cpu: 0
      memory: 0
  # These three are not available in this version, and must stay false.
  aws:
    enabled: false
  externalGrpc:
    enabled: false
  scaleDown:
    enabled: false

metrics:
  # The series that name a VPA: about 15 for each container. Without them the totals remain.
  perVpa: true
