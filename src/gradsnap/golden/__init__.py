"""A golden on disk and on the Hub."""
