"""What is asked for: options, the matrix, the registry, precision, the mesh and the context."""
