"""Our own training step, for a task under any strategy, backend and layout."""
