"""Speculative decoding on Ray that never changes a reply."""
