# A draft model, and a model cache on a claim named outrider-models, scraped by the Prometheus operator.
config:
  speculative_config:
    model: HuggingFaceTB/SmolLM2-135M-Instruct
volumes:
  modelCache: outrider-models
monitoring:
  serviceMonitor: true
networkPolicy:
  clients:
    - podSelector: {}
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
