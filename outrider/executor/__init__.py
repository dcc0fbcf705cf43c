"""Loads a model onto its device, in one process or as several tensor-parallel ranks."""
