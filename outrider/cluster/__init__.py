"""Plans a service, places its actors on Ray or in this process, and keeps them running."""
