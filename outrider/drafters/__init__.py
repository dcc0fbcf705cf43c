"""Ways to guess tokens, one file for each."""
