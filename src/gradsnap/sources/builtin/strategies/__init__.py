"""Parallel layouts: each is a function from a model and a context to a model."""
