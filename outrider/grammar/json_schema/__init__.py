"""Compiles a JSON Schema to a grammar."""
