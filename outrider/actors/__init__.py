"""The four roles, and the hosts that run them in threads or Ray actors."""
