{{- define "fedmend.labels" -}}
app.kubernetes.io/name: fedmend
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}
