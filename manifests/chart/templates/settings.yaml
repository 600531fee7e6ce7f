apiVersion: v1
kind: ConfigMap
metadata:
  name: plimsoll-config
  namespace: {{ quote .Release.Namespace }}
data:
  config.yaml: |
    {{- toYaml (.Values.settings | default dict) | nindent 4 }}
