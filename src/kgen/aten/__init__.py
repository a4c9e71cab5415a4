"""Reads graphs of PyTorch's ATen operators as kernels. Importing a module of this package imports PyTorch."""
