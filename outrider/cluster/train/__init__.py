"""`outrider train`: from a file of requests to a learned drafter."""
