apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: plimsoll
  namespace: plimsoll
spec:
  groups:
    - name: plimsoll
      rules:
        - alert: PlimsollHasNoLeader
          expr: absent(plimsoll_leader == 1)
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: "No replica of plimsoll leads, so nothing is recommended, updated or scaled."
            description: Check its pods, its log and the Lease plimsoll.
        - alert: PlimsollCacheStale
          expr: plimsoll_cache_live == 0
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "A watch of {{ $labels.instance }} is failing. While it leads, nothing is disrupted or scaled."
            description: Its log names the kind and the cause.
        - alert: PlimsollSettingsInvalid
          expr: min(plimsoll_settings_valid) == 0
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: "The latest settings of plimsoll are not in force."
            description: See the InvalidSettings event on the ConfigMap plimsoll-config.
        - alert: PlimsollYieldsToUpstreamVpa
          expr: max(plimsoll_upstream_active) == 1
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: "plimsoll sees the upstream VPA, so it sizes no pod."
            description: The UpstreamActive event on each VPA says what it has seen.
        - alert: PlimsollYieldsToClusterAutoscaler
          expr: max(plimsoll_cluster_autoscaler_active) == 1
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: "plimsoll sees cluster-autoscaler, so it adds and removes no node."
            description: Its log and plimsoll plan say what it has seen.
        - alert: PlimsollWebhookBroken
          expr: max(plimsoll_webhook_registered) == 0 or min(plimsoll_webhook_reachable) == 0
          for: 5m
          labels: {severity: critical}
          annotations:
            summary: "The API server does not reach the webhook, so new pods are not sized."
            description: Check the MutatingWebhookConfiguration plimsoll, its Service, and any firewall before the webhook's port.
        - alert: PlimsollCertificateExpiring
          expr: min(plimsoll_certificate_expiry_timestamp_seconds) - time() < 7 * 86400
          for: 1h
          labels: {severity: warning}
          annotations:
            summary: "The webhook certificate expires within a week."
            description: Check the log, and whatever fills the Secret plimsoll-webhook-tls.
        - alert: PlimsollActorRestarting
          expr: sum by (actor) (increase(plimsoll_actor_restarts_total[30m])) > 0 or sum by (actor) (plimsoll_actor_restarts_total unless plimsoll_actor_restarts_total offset 30m)
          for: 1m
          labels: {severity: warning}
          annotations:
            summary: "The {{ $labels.actor }} of plimsoll has panicked."
            description: That is a bug. The log has the message.
        - alert: PlimsollHasNoUsage
          expr: plimsoll_metrics_api_up == 0
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: "plimsoll cannot read usage, so recommendations stand still."
            description: Check that kubectl top pod works.
        - alert: PlimsollUsageIsStale
          expr: sum(plimsoll_sampled_pods{sample!="recent"}) / sum(plimsoll_sampled_pods) > 0.1
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: "Over 10% of the pods under a VPA have no recent usage sample, so their workloads do not shrink."
            description: The condition MetricsUnavailable names the pods. Check metrics-server and kubectl top pod.
        - alert: PlimsollCannotSaveHistory
          expr: sum(increase(plimsoll_checkpoint_writes_total{result="failed"}[20m])) > 0
          for: 30m
          labels: {severity: warning}
          annotations:
            summary: "Checkpoints keep failing, so a restart would lose history."
            description: The log has the error.
        - alert: PlimsollCannotSaveState
          expr: plimsoll_state_saved == 0
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: "The ConfigMap plimsoll-state is full or cannot be written, so plimsoll does less."
            description: The log has the error, or what is left out.
        - alert: VpaMisconfigured
          expr: plimsoll_vpa_condition{condition=~"ConfigUnsupported|Overlap|HpaConflict|UnmatchedPolicy", status="True"}
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: "The VPA {{ $labels.vpa_namespace }}/{{ $labels.vpa_name }} has the condition {{ $labels.condition }} ({{ $labels.reason }})."
            description: kubectl describe vpa says what to change.
        - alert: VpaUpdateBlocked
          expr: plimsoll_vpa_condition{condition="UpdateBlocked", reason=~"PodsRefused|ReplacementRefused|WebhookUnreachable|CameBackUnchanged|NoPlace|NoNodeCanCome|QuotaFull|EvictionRefused|ResizeRefused|Capped|ContainerDown|ResizeDidNotHelp|InitContainerOomKilled"}
          for: 30m
          labels: {severity: warning}
          annotations:
            summary: "Pods of the VPA {{ $labels.vpa_namespace }}/{{ $labels.vpa_name }} keep the wrong size ({{ $labels.reason }})."
            description: kubectl describe vpa says why.
        - alert: PodsGetNoNode
          expr: sum by (reason) (plimsoll_pending_pods{reason!~"TriggersScaleUp|AwaitsNode|AwaitsPredecessor|FitsAfterOthers|Nominated|NextPass|SchedulingGated|Expendable|Delayed"}) > 0
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: "{{ $value }} pending pods get no node ({{ $labels.reason }})."
            description: See their NotTriggerScaleUp events.
