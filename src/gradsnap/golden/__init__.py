"""A golden on disk."""
