"""Transformers models on a flat batch, and what becomes of their logits."""
