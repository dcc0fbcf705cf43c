"""A scorer in several processes: the leader is the role itself, and the followers are its children."""
