"""Models that transformers describes."""
