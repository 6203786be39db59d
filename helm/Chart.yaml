apiVersion: v2
name: warmbatch
description: Offline LLM batches on warm workers that scale from zero with the backlog
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
