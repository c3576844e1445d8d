"""pytest, and the Hugging Face Trainer."""
