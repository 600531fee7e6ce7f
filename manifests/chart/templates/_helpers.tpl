{{/*
Renders a file of the folder `files` in the release's namespace. Those files are copies of the plain manifests.
*/}}
{{- define "plimsoll.file" -}}
{{- $root := index . 0 -}}
{{- $root.Files.Get (printf "files/%s" (index . 1)) | replace "namespace: plimsoll" (printf "namespace: %q" $root.Release.Namespace) -}}
{{- end -}}

{{/*
The same for a file of one object, with labels added.
*/}}
{{- define "plimsoll.labelled" -}}
{{- $object := include "plimsoll.file" . | fromYaml -}}
{{- with index . 2 }}{{ $_ := set $object.metadata "labels" . }}{{ end -}}
{{- toYaml $object -}}
{{- end -}}
