"""What runs the training steps: a user's command, a user's loop, or our own step."""
