"""Structured output: from a constraint to token masks, and the check of a finished reply."""
