"""Measure a golden's noise, from which its tolerances follow."""
