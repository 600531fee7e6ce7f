apiVersion: v2
name: plimsoll
description: One daemon that sizes Kubernetes pods, adds the nodes they need and removes the rest
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
annotations:
  artifacthub.io/license: Apache-2.0
