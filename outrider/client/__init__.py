"""The client handle, and the one request path that every way in shares."""
