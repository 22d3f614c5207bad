{{- if and (include "cc.hasManager" .) (.Values.externalLoadBalancers).injectReadinessGates }}
{{- if not (.Values.externalLoadBalancers).enabled }}
{{- fail "externalLoadBalancers.injectReadinessGates needs externalLoadBalancers.enabled" }}
{{- end }}
{{- $name := printf "%s-webhook" .Release.Name }}
{{- /* An upgrade keeps the certificate, since the replicas take a minute to see a new one. */}}
{{- $data := (lookup "v1" "Secret" .Release.Namespace $name).data }}
{{- if not $data }}
{{- $host := printf "%s.%s.svc" $name .Release.Namespace }}
{{- $ca := genCA $name 3650 }}
{{- $own := genSignedCert $host nil (list $host) 3650 $ca }}
{{- $data = dict "ca.crt" (b64enc $ca.Cert) "tls.crt" (b64enc $own.Cert) "tls.key" (b64enc $own.Key) }}
{{- end }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "cc.labels" . | nindent 4 }}
type: kubernetes.io/tls
data: {{- toYaml $data | nindent 2 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "cc.labels" . | nindent 4 }}
spec:
  selector:
    {{- include "cc.labels" . | nindent 4 }}
    app.kubernetes.io/component: manager
  ports:
    - {name: https, port: 443, targetPort: https}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: {{ $name }}
  labels: {{- include "cc.labels" . | nindent 4 }}
webhooks:
  - name: readiness-gates.cloud-controller.k8s.local
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: {{ (.Values.externalLoadBalancers).webhookFailurePolicy }}
    clientConfig:
      caBundle: {{ index $data "ca.crt" }}
      service: {name: {{ $name }}, namespace: {{ .Release.Namespace }}, path: /inject-readiness-gates}
    namespaceSelector:
      matchLabels:
        elbv2.k8s.aws/pod-readiness-gate-inject: enabled
    objectSelector:
      matchExpressions:
        - {key: app.kubernetes.io/name, operator: NotIn, values: [cloud-controller]}
    rules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
{{- end }}
