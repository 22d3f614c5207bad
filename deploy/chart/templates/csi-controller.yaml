{{- range $kind, $driver := include "cc.drivers" . | fromJson }}
{{- $name := printf "%s-%s" $.Release.Name $kind }}
{{- $disk := eq $kind "disk" }}
---
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: {{ $driver }}
  labels: {{- include "cc.labels" $ | nindent 4 }}
spec:
  attachRequired: {{ $disk }}
  podInfoOnMount: {{ not $disk }}
  fsGroupPolicy: {{ ternary "File" "ReadWriteOnceWithFSType" $disk }}
  {{- if not $disk }}
  # For volumes whose key is fetched with the Pod's workload identity.
  tokenRequests:
    - audience: api://AzureADTokenExchange
  {{- if $.Values.csi.file.inlineVolumes }}
  volumeLifecycleModes: [Persistent, Ephemeral]
  {{- end }}
  {{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  namespace: {{ $.Release.Namespace }}
  labels: {{- include "cc.labels" $ | nindent 4 }}
spec:
  replicas: {{ include "cc.replicas" $ }}
  selector:
    matchLabels:
      {{- include "cc.labels" $ | nindent 6 }}
      app.kubernetes.io/component: {{ $kind }}
  template:
    metadata:
      labels:
        {{- include "cc.labels" $ | nindent 8 }}
        app.kubernetes.io/component: {{ $kind }}
        {{- with $.Values.podLabels }}{{ toYaml . | nindent 8 }}{{ end }}
      {{- with $.Values.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: {{ $name }}
      imagePullSecrets: {{- toYaml $.Values.imagePullSecrets | nindent 8 }}
      {{- include "cc.scheduling" $ | nindent 6 }}
      securityContext: {{- toYaml $.Values.podSecurityContext | nindent 8 }}
      containers:
        - name: driver
          {{- include "cc.image" $ | nindent 10 }}
          {{- include "cc.confined" $ | nindent 10 }}
          args:
            - csi
            - --mode=controller
            - --driver={{ $kind }}
            - --cloud-provider={{ $.Values.provider }}
            - --v={{ $.Values.verbosity }}
            - --http-endpoint=:9808
            {{- include "cc.configArg" $ | nindent 12 }}
            {{- with (get $.Values.csi $kind).extraArgs }}{{ toYaml . | nindent 12 }}{{ end }}
          env: {{- include "cc.env" $ | nindent 12 }}
          # So that a rollout stops at a driver that cannot start.
          readinessProbe:
            httpGet: {path: /healthz, port: 9808}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: 9808}
            initialDelaySeconds: 10
            timeoutSeconds: 5
            failureThreshold: 5
          resources: {{- toYaml $.Values.resources | nindent 12 }}
          volumeMounts:
            - {name: socket, mountPath: /csi}
            {{- include "cc.cloudMounts" $ | nindent 12 }}
        {{- include "cc.sidecar" (dict "root" $ "name" "provisioner") | nindent 8 }}
            - --leader-election
            - --extra-create-metadata
            - --timeout=60s
            {{- if $disk }}
            - --default-fstype=ext4
            {{- end }}
        {{- include "cc.sidecar" (dict "root" $ "name" "resizer") | nindent 8 }}
            - --leader-election
            - --timeout=60s
            - --handle-volume-inuse-error=false
        {{- if $disk }}
        {{- include "cc.sidecar" (dict "root" $ "name" "attacher") | nindent 8 }}
            - --leader-election
            - --timeout=6m
            - --worker-threads=100
        {{- end }}
        {{- if (get $.Values.csi $kind).snapshots }}
        {{- include "cc.sidecar" (dict "root" $ "name" "snapshotter") | nindent 8 }}
            - --leader-election
            - --extra-create-metadata
        {{- end }}
      volumes:
        - {name: socket, emptyDir: {}}
        {{- include "cc.cloudVolumes" $ | nindent 8 }}
{{- end }}
