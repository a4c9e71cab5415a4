"""The language: text to kernels, kernels to checked programs, and kernels back to text."""
