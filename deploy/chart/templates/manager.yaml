{{- if include "cc.hasManager" . }}
{{- $routes := not (empty .Values.clusterCIDR) }}
{{- $webhook := (.Values.externalLoadBalancers).injectReadinessGates -}}
apiVersion: apps/v1
kind: {{ include "cc.managerKind" . }}
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "cc.labels" . | nindent 4 }}
spec:
  # A replica holds a port of its node, so an old one must stop before a new one starts there.
  {{- if eq (include "cc.managerKind" .) "DaemonSet" }}
  updateStrategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  {{- else }}
  replicas: {{ include "cc.replicas" . }}
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: {{ include "cc.maxUnavailable" . }}}
  {{- end }}
  selector:
    matchLabels:
      {{- include "cc.labels" . | nindent 6 }}
      app.kubernetes.io/component: manager
  template:
    metadata:
      labels:
        {{- include "cc.labels" . | nindent 8 }}
        app.kubernetes.io/component: manager
        {{- with .Values.podLabels }}{{ toYaml . | nindent 8 }}{{ end }}
      {{- with .Values.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ .Release.Name }}
      imagePullSecrets: {{- toYaml .Values.imagePullSecrets | nindent 8 }}
      # It must run before there is a CNI or cluster DNS, on a Node that it has yet to initialise.
      hostNetwork: true
      dnsPolicy: Default
      {{- include "cc.scheduling" . | nindent 6 }}
        - {key: node.cloudprovider.kubernetes.io/uninitialized, operator: Exists}
        - {key: node.kubernetes.io/not-ready, operator: Exists}
        - {key: node.kubernetes.io/network-unavailable, operator: Exists}
      securityContext: {{- toYaml .Values.podSecurityContext | nindent 8 }}
      containers:
        - name: manager
          {{- include "cc.image" . | nindent 10 }}
          {{- include "cc.confined" . | nindent 10 }}
          args:
            - --cloud-provider={{ .Values.provider }}
            - {{ printf "--cluster-name=%v" .Values.clusterName | quote }}
            - --configure-cloud-routes={{ $routes }}
            {{- if $routes }}
            - {{ printf "--cluster-cidr=%s" .Values.clusterCIDR | quote }}
            {{- end }}
            - --allocate-node-cidrs={{ .Values.allocateNodeCIDRs }}
            - --secure-port={{ .Values.port }}
            - --v={{ .Values.verbosity }}
            {{- if $webhook }}
            - --inject-readiness-gates
            - --tls-cert-file=/etc/webhook/tls.crt
            - --tls-private-key-file=/etc/webhook/tls.key
            {{- end }}
            {{- include "cc.configArg" . | nindent 12 }}
            {{- with .Values.extraArgs }}{{ toYaml . | nindent 12 }}{{ end }}
          env: {{- include "cc.env" . | nindent 12 }}
          ports:
            - {name: https, containerPort: {{ .Values.port }}}
          # A Node that is not initialised may have no address for the kubelet to probe.
          startupProbe:
            httpGet: {host: 127.0.0.1, path: /livez, port: https, scheme: HTTPS}
            periodSeconds: 5
            failureThreshold: 36
          livenessProbe:
            httpGet: {host: 127.0.0.1, path: /livez, port: https, scheme: HTTPS}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {host: 127.0.0.1, path: /readyz, port: https, scheme: HTTPS}
            periodSeconds: 5
            timeoutSeconds: 5
          resources: {{- toYaml .Values.resources | nindent 12 }}
          volumeMounts: {{- include "cc.cloudMounts" . | nindent 12 }}
            {{- if $webhook }}
            - {name: webhook, mountPath: /etc/webhook, readOnly: true}
            {{- end }}
      volumes: {{- include "cc.cloudVolumes" . | nindent 8 }}
        {{- if $webhook }}
        - {name: webhook, secret: {secretName: {{ .Release.Name }}-webhook}}
        {{- end }}
{{- end }}
