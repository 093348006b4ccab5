apiVersion: v2
name: kvtide
description: A distributed KV cache for LLM serving, on a KubeRay cluster or as a DaemonSet beside your engines
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
