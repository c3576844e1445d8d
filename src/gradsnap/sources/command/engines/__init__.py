"""Libraries that unscale, clip and step for a script, on buffers of their own: one file each."""
