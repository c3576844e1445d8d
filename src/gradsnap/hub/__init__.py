"""Goldens on the Hugging Face Hub."""
