{{- define "cc.managerRules" }}
- {apiGroups: [""], resources: [nodes], verbs: [get, list, watch, patch, delete]}
- {apiGroups: [""], resources: [services], verbs: [list, watch]}
- {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
- {apiGroups: [""], resources: [nodes/status, services/status], verbs: [patch]}
- {apiGroups: [""], resources: [events], verbs: [create, patch]}
{{- if eq .Values.provider "azure" }}
# For the serviceNamespaceSelector of a load balancer.
- {apiGroups: [""], resources: [namespaces], verbs: [list, watch]}
{{- end }}
{{- if (.Values.externalLoadBalancers).enabled }}
- {apiGroups: [""], resources: [pods], verbs: [list, watch]}
- {apiGroups: [""], resources: [pods/status], verbs: [patch]}
- {apiGroups: [elbv2.k8s.aws], resources: [targetgroupbindings], verbs: [list]}
{{- end }}
# For callers of /metrics.
- {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
- {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
{{- end }}
{{- if include "cc.hasManager" . }}
{{- $name := .Release.Name }}
{{- include "cc.account" (dict "root" . "name" $name "rules" (include "cc.managerRules" .)) }}
---
# The Lease is the one that the Go controller uses, so that the two never lead together.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  namespace: kube-system
  labels: {{- include "cc.labels" . | nindent 4 }}
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [cloud-controller-manager]
    verbs: [get, update]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [extension-apiserver-authentication]
    verbs: [get]
---
{{ include "cc.roleBinding" (dict "root" . "name" $name "account" $name "namespace" "kube-system" "role" $name) }}
{{- end }}
