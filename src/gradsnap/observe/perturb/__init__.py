"""The roundings that a noise probe puts into a step."""
