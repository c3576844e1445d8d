"""What the package exports, built on everything else."""
