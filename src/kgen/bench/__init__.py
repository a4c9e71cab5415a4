"""Races kernels against the vendor libraries, which are reached through PyTorch."""
