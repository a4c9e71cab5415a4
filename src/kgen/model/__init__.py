"""Kernels as written (`syntax`), as checked (`program`), and with sizes (`problem`)."""
