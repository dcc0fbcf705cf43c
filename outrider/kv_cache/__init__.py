"""Allocates the blocks of a KV cache, and shares those of common prefixes."""
