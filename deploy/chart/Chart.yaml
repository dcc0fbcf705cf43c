apiVersion: v2
name: outrider
description: Outrider on KubeRay, as an HTTP service or a batch job
version: 0.1.0
appVersion: 0.1.0
