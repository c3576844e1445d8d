"""The training step that the recorder and the verifier share."""
