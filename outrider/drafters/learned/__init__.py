"""Drafters that were trained on the target's hidden states. Each method's file has its network and its layouts."""
