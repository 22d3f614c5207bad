{{- $kubelet := .Values.csi.kubeletDir }}
{{- range $kind, $driver := include "cc.drivers" . | fromJson }}
{{- $name := printf "%s-%s-node" $.Release.Name $kind }}
{{- $port := eq $kind "disk" | ternary 9809 9810 }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ $name }}
  namespace: {{ $.Release.Namespace }}
  labels: {{- include "cc.labels" $ | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "cc.labels" $ | nindent 6 }}
      app.kubernetes.io/component: {{ $kind }}-node
  template:
    metadata:
      labels:
        {{- include "cc.labels" $ | nindent 8 }}
        app.kubernetes.io/component: {{ $kind }}-node
    spec:
      serviceAccountName: {{ $name }}
      priorityClassName: system-node-critical
      imagePullSecrets: {{- toYaml $.Values.imagePullSecrets | nindent 8 }}
      # For the metadata service, and so that an SMB connection outlives this Pod.
      hostNetwork: true
      dnsPolicy: Default
      nodeSelector: {kubernetes.io/os: linux}
      tolerations:
        - operator: Exists
      securityContext: {runAsUser: 0, runAsGroup: 0}
      containers:
        - name: driver
          {{- include "cc.image" $ | nindent 10 }}
          securityContext: {privileged: true, readOnlyRootFilesystem: true}
          args:
            - csi
            - --mode=node
            - --driver={{ $kind }}
            - --cloud-provider={{ $.Values.provider }}
            - --v={{ $.Values.verbosity }}
            - --http-endpoint=127.0.0.1:{{ $port }}
            - {{ printf "--kubelet-registration-path=%s/plugins/%s/csi.sock" $kubelet $driver | quote }}
            {{- if $.Values.csi.configOnNodes }}{{ include "cc.configArg" $ | nindent 12 }}{{ end }}
            {{- with (get $.Values.csi $kind).extraArgs }}{{ toYaml . | nindent 12 }}{{ end }}
          env:
            - name: CSI_NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            {{- include (ternary "cc.env" "cc.apiServerEnv" $.Values.csi.configOnNodes) $ | nindent 12 }}
          lifecycle:
            preStop:
              exec:
                command: [cloud-controller, csi, --mode=pre-stop, --driver={{ $kind }}, --cloud-provider={{ $.Values.provider }}]
          # So that a rollout stops at the first node on which the driver cannot start.
          readinessProbe:
            httpGet: {host: 127.0.0.1, path: /healthz, port: {{ $port }}}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {host: 127.0.0.1, path: /healthz, port: {{ $port }}}
            initialDelaySeconds: 10
            timeoutSeconds: 5
            failureThreshold: 5
          {{- with $.Values.csi.nodeResources }}
          resources: {{- toYaml . | nindent 12 }}
          {{- end }}
          volumeMounts:
            - {name: socket, mountPath: /csi}
            - {name: registration, mountPath: /registration}
            - {name: kubelet, mountPath: {{ $kubelet | quote }}, mountPropagation: Bidirectional}
            - {name: dev, mountPath: /dev}
            - {name: run, mountPath: /run/mount}
            {{- if $.Values.csi.configOnNodes }}{{ include "cc.cloudMounts" $ | nindent 12 }}{{ end }}
      volumes:
        - name: socket
          hostPath: {path: {{ printf "%s/plugins/%s" $kubelet $driver | quote }}, type: DirectoryOrCreate}
        - name: registration
          hostPath: {path: {{ printf "%s/plugins_registry" $kubelet | quote }}, type: Directory}
        - name: kubelet
          hostPath: {path: {{ $kubelet | quote }}, type: Directory}
        - name: dev
          hostPath: {path: /dev, type: Directory}
        - {name: run, emptyDir: {}}
        {{- if $.Values.csi.configOnNodes }}{{ include "cc.cloudVolumes" $ | nindent 8 }}{{ end }}
{{- end }}
