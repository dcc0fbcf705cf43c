"""Request state and step planning, on token ids alone."""
