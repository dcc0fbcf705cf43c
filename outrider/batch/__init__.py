"""Batch jobs: a JSON Lines file of requests in, a row for each out, resumable at any moment."""
