"""The ways in: config, launch, the client handle and the command line."""
