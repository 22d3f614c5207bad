# aws or azure.
provider: aws
# --cluster-name. On Azure it names the load balancers, so keep the value that you have.
clusterName: kubernetes

# The chart of a release names the image of that release. In a checkout, this is the image that
# `make images` builds.
image:
  repository: cloud-controller
  tag: "" # The chart's appVersion.
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Where the cloud config is: in a Secret of the release's namespace, or in a file on the node.
# AWS needs none on a tagged instance.
cloudConfig:
  secretName: ""
  secretKey: cloud-config
  hostPath: ""

# A new cluster may not route the `kubernetes` Service until its CNI runs, which may wait for us.
apiServer:
  host: ""
  port: 6443

# Pod ranges, such as 10.244.0.0/16. Setting this turns on cloud routes.
clusterCIDR: ""
# Azure only: also give each Node its ranges.
allocateNodeCIDRs: false

# AWS only: the Services of aws-load-balancer-controller. See docs/aws-external.md.
externalLoadBalancers:
  # Grants the RBAC rules for them. The cloud config must have ServeExternalLoadBalancers = true too.
  enabled: false
  # A webhook gives readiness gates to new Pods in the namespaces that have the label
  # elbv2.k8s.aws/pod-readiness-gate-inject=enabled.
  injectReadinessGates: false
  # With Fail, those Pods cannot be created while no replica answers.
  webhookFailurePolicy: Ignore

# The cloud controller manager. Turn it off to install only the CSI drivers.
manager:
  enabled: true

# Unset, the manager is a DaemonSet on the control plane Nodes. With a number, or with a nodeSelector
# for other Nodes, it is a Deployment. Each Deployment has this many replicas, or 2.
replicas: null
port: 10258
verbosity: 2
extraArgs: []
# For every container that calls the cloud's API.
env: []
# For the same containers: a client certificate, a private CA or a projected token.
extraVolumes: []
extraVolumeMounts: []
serviceAccountAnnotations: {}

# These are for the manager's Pods and the CSI controllers', and not for the node plugins.
podLabels: {}
podAnnotations: {}
nodeSelector:
  node-role.kubernetes.io/control-plane: ""
# Added to the tolerations that a new cluster needs.
tolerations: []
affinity: {}
priorityClassName: system-cluster-critical
# Lets a drain take one replica of each Deployment at a time. Leave it off while a replica is
# Pending for lack of a node, or it blocks every drain.
podDisruptionBudget:
  enabled: false
resources:
  requests:
    cpu: 20m
    memory: 48Mi
# A root-only azure.json on the node needs runAsUser: 0 and runAsNonRoot: false.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  seccompProfile:
    type: RuntimeDefault

# For the Prometheus operator. Prometheus's service account must be allowed to get /metrics.
serviceMonitor:
  enabled: false
  labels: {}

csi:
  # ebs.csi.aws.com or disk.csi.azure.com.
  disk:
    enabled: false
    # Needs the VolumeSnapshot CRDs and their controller.
    snapshots: false
    extraArgs: []
  # file.csi.azure.com.
  file:
    enabled: false
    snapshots: false
    # Lets a Pod declare a share in its own spec. To change it, delete the CSIDriver object first.
    inlineVolumes: false
    extraArgs: []
  kubeletDir: /var/lib/kubelet
  # Give the node plugins the cloud config too. On Azure they then read their exact disk limit,
  # and the keys of storage accounts that no Secret holds.
  configOnNodes: false
  nodeResources:
    requests:
      cpu: 10m
      memory: 32Mi
  sidecars:
    # The registry path of the images below. Change it to pull from a mirror.
    repository: registry.k8s.io/sig-storage
    provisioner: csi-provisioner:v6.1.0
    attacher: csi-attacher:v4.10.0
    resizer: csi-resizer:v2.0.0
    snapshotter: csi-snapshotter:v8.4.0
