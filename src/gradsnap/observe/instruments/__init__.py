"""Each attaches to a model, and adds its findings to a step's record."""
