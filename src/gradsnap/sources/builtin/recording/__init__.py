"""Write what a built-in step's golden is computed from, and its results."""
