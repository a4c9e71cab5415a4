"""Cuts a graph into regions, chooses a schedule for each, and joins them in one plan."""
