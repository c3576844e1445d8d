"""Where each library keeps weights and gradients: one file each."""
