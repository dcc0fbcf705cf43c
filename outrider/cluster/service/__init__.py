"""Starts a service, in this process or on Ray, and connects clients to it."""
