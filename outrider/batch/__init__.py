"""Batch jobs: a JSON Lines file of requests in, a result for each out, resumable at any moment."""
