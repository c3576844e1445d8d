"""Statistics, budgets, verdict and diagnosis. Knows no model and no strategy."""
