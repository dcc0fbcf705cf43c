"""The messages that roles and clients exchange."""
