"""Engines for convolutions whose groups have few channels or few filters, which leave a large tile nearly empty."""
