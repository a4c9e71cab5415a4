"""Matmul and convolution: tile order + two operand loaders + matrix engine + epilogue + store."""
