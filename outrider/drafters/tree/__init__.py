"""Dynamic draft trees, into which any drafters' tokens are mixed. Start at `builder`."""
