{{- if (.Values.podDisruptionBudget).enabled }}
{{- $components := include "cc.drivers" . | fromJson | keys }}
{{- if and (include "cc.hasManager" .) (eq (include "cc.managerKind" .) "Deployment") }}
{{- $components = append $components "manager" }}
{{- end }}
{{- range sortAlpha $components }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $.Release.Name }}-{{ . }}
  namespace: {{ $.Release.Namespace }}
  labels: {{- include "cc.labels" $ | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "cc.labels" $ | nindent 6 }}
      app.kubernetes.io/component: {{ . }}
{{- end }}
{{- end }}
