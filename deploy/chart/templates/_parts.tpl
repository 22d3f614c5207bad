{{- define "cc.labels" -}}
app.kubernetes.io/name: cloud-controller
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{- define "cc.image" -}}
image: {{ printf "%s:%v" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{- define "cc.confined" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
{{- end }}

{{/* The items of `env` that lead to the API server. */}}
{{- define "cc.apiServerEnv" -}}
{{- with .Values.apiServer.host }}
- name: KUBERNETES_SERVICE_HOST
  value: {{ . | quote }}
- name: KUBERNETES_SERVICE_PORT
  value: {{ $.Values.apiServer.port | quote }}
{{- end }}
{{- end }}

{{- define "cc.env" -}}
{{- include "cc.apiServerEnv" . }}
{{- with .Values.env }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{- define "cc.configArg" -}}
{{- if or .Values.cloudConfig.secretName .Values.cloudConfig.hostPath }}
- --cloud-config=/etc/cloud-controller/config
{{- end }}
{{- end }}

{{- define "cc.configMount" -}}
{{- if .Values.cloudConfig.secretName }}
- {name: config, mountPath: /etc/cloud-controller, readOnly: true}
{{- else if .Values.cloudConfig.hostPath }}
- {name: config, mountPath: /etc/cloud-controller/config, readOnly: true}
{{- end }}
{{- end }}

{{- define "cc.configVolume" -}}
{{- with .Values.cloudConfig }}
{{- if .secretName }}
- name: config
  secret:
    secretName: {{ .secretName | quote }}
    items:
      - {key: {{ .secretKey | quote }}, path: config}
{{- else if .hostPath }}
- name: config
  hostPath: {path: {{ .hostPath | quote }}, type: File}
{{- end }}
{{- end }}
{{- end }}

{{/* A service account, with a ClusterRole of its own. Takes root, name and rules. */}}
{{- define "cc.account" -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ .name }}
  namespace: {{ .root.Release.Namespace }}
  labels: {{- include "cc.labels" .root | nindent 4 }}
  annotations: {{- toYaml .root.Values.serviceAccountAnnotations | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ .name }}
  labels: {{- include "cc.labels" .root | nindent 4 }}
rules: {{- .rules | trim | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ .name }}
  labels: {{- include "cc.labels" .root | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ .name }}}
subjects:
  - {kind: ServiceAccount, name: {{ .name }}, namespace: {{ .root.Release.Namespace }}}
{{- end }}

{{/* Gives an account a Role in a namespace. Takes root, name, account, namespace and role. */}}
{{- define "cc.roleBinding" -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ .name }}
  namespace: {{ .namespace }}
  labels: {{- include "cc.labels" .root | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ .role }}}
subjects:
  - {kind: ServiceAccount, name: {{ .account }}, namespace: {{ .root.Release.Namespace }}}
{{- end }}

{{/* The CSI drivers that are switched on: their names by kind, as JSON. */}}
{{- define "cc.drivers" -}}
{{- $drivers := dict }}
{{- if .Values.csi.disk.enabled }}
{{- $_ := set $drivers "disk" (eq .Values.provider "aws" | ternary "ebs.csi.aws.com" "disk.csi.azure.com") }}
{{- end }}
{{- if .Values.csi.file.enabled }}
{{- if ne .Values.provider "azure" }}{{ fail "csi.file is for provider azure" }}{{ end }}
{{- $_ := set $drivers "file" "file.csi.azure.com" }}
{{- end }}
{{- toJson $drivers }}
{{- end }}

{{/*
A sidecar's container, without its own arguments. Takes root and name.
The registry's default is repeated here for values that were saved with an empty one.
*/}}
{{- define "cc.sidecar" -}}
{{- $images := .root.Values.csi.sidecars -}}
- name: {{ .name }}
  image: {{ printf "%s/%s" ($images.repository | default "registry.k8s.io/sig-storage") (get $images .name) | quote }}
  {{- include "cc.confined" . | nindent 2 }}
  env: {{- include "cc.apiServerEnv" .root | nindent 4 }}
  volumeMounts:
    - {name: socket, mountPath: /csi}
  args:
    - --csi-address=/csi/csi.sock
{{- end }}

{{/* Not empty if the manager is installed. An upgrade with --reuse-values may lack the value. */}}
{{- define "cc.hasManager" -}}
{{- if dig "manager" "enabled" true .Values.AsMap }}true{{ end }}
{{- end }}

{{/* The replicas of each Deployment. */}}
{{- define "cc.replicas" -}}
{{- if kindIs "invalid" .Values.replicas }}2{{ else }}{{ .Values.replicas }}{{ end }}
{{- end }}

{{/* A DaemonSet follows the control plane as it grows, and leaves no replica Pending. */}}
{{- define "cc.managerKind" -}}
{{- $onControlPlane := hasKey (.Values.nodeSelector | default dict) "node-role.kubernetes.io/control-plane" }}
{{- and $onControlPlane (kindIs "invalid" .Values.replicas) | ternary "DaemonSet" "Deployment" }}
{{- end }}

{{/*
For the manager's Deployment: one old replica runs until a new one is ready. Where only one node
matches, the rollout could then never start, so there the old replica stops first.
*/}}
{{- define "cc.maxUnavailable" -}}
{{- $matching := 0 }}
{{- range $node := (lookup "v1" "Node" "" "").items }}
{{- $labels := $node.metadata.labels | default dict }}
{{- if eq (toJson $labels) (toJson (mergeOverwrite (deepCopy $labels) ($.Values.nodeSelector | default dict))) }}
{{- $matching = add1 $matching }}
{{- end }}
{{- end }}
{{- if eq (int $matching) 1 }}100%{{ else }}{{ max 1 (sub (int (include "cc.replicas" .)) 1) }}{{ end }}
{{- end }}

{{/* The items of `volumeMounts` for a container that talks to the cloud. */}}
{{- define "cc.cloudMounts" -}}
{{- include "cc.configMount" . }}
{{- with .Values.extraVolumeMounts }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{- define "cc.cloudVolumes" -}}
{{- include "cc.configVolume" . }}
{{- with .Values.extraVolumes }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{/* Where the manager and the CSI controllers run. It ends within `tolerations`, so that more can follow. */}}
{{- define "cc.scheduling" -}}
priorityClassName: {{ dig "priorityClassName" "system-cluster-critical" .Values.AsMap | quote }}
nodeSelector: {{- toYaml .Values.nodeSelector | nindent 2 }}
{{- with .Values.affinity }}
affinity: {{- toYaml . | nindent 2 }}
{{- end }}
tolerations:
  {{- with .Values.tolerations }}{{ toYaml . | nindent 2 }}{{ end }}
  - {key: node-role.kubernetes.io/control-plane, operator: Exists}
  - {key: CriticalAddonsOnly, operator: Exists}
{{- end }}
