"""Watching a user's own training command, from inside each of its processes."""
