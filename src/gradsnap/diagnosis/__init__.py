"""From a failure's measurements to its cause."""
