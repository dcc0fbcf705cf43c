"""The client handle, through which the Python API, the server and batch jobs all send requests."""
