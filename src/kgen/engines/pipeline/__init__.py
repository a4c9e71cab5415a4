"""Hopper's persistent kernel, apart from what it computes: rings, roles, shared memory and the order of tiles."""
