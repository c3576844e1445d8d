"""Try a command's flags in combination, and narrow each failure. Imports no torch."""
