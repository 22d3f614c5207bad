apiVersion: v2
name: cloud-controller
description: A cloud controller manager and CSI drivers for AWS and Azure
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.31.0-0"
