"""Turns decisions into source text: parameters, addresses, expressions, and whole files."""
