"""`outrider bench`: times a server or a handle on a file of requests."""
