{{- /* The first object of the file is the daemon's ServiceAccount. */ -}}
{{- $objects := include "plimsoll.file" (list . "rbac.yaml") | splitList "\n---\n" }}
{{- $account := first $objects | fromYaml }}
{{- with .Values.serviceAccount.annotations }}{{ $_ := set $account.metadata "annotations" . }}{{ end }}
{{ toYaml $account }}
---
{{ rest $objects | join "\n---\n" }}
---
{{ include "plimsoll.file" (list . "confinement.yaml") }}
