"""Derives the gradient of a kernel from its graph, as another kernel."""
