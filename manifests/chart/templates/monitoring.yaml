{{- if .Values.serviceMonitor.enabled }}
---
{{ include "plimsoll.labelled" (list . "service-monitor.yaml" .Values.serviceMonitor.labels) }}
{{- end }}
{{- if .Values.alerts.enabled }}
---
{{ include "plimsoll.labelled" (list . "alerts.yaml" .Values.alerts.labels) }}
{{- end }}
{{- if .Values.networkPolicy.enabled }}
---
{{ include "plimsoll.file" (list . "network-policy.yaml") }}
{{- end }}
{{- if .Values.grafanaDashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: plimsoll-dashboard
  namespace: {{ quote .Release.Namespace }}
  labels: {grafana_dashboard: "1"}
data:
  plimsoll.json: {{ .Files.Get "files/plimsoll.json" | quote }}
{{- end }}
