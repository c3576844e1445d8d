"""Tolerances and the verdict. Knows no task, model or framework."""
