"""Proves instances right against a float64 reference, and times them."""
