"""The conformance suite that every device family passes, and its benchmark."""
