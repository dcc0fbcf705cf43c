"""The proposer, scorer and sampler roles, and the hosts that run any role in a thread or a Ray actor."""
