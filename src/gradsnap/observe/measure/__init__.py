"""Sums that describe a rank's tensors against a golden's, and that add across ranks."""
