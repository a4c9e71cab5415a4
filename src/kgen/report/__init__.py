"""Merges results, compares them with earlier ones, and shows them on a page."""
