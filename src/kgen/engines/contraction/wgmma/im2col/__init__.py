"""Convolutions on wgmma: TMA's im2col mode reads the windows, so that they are never written out."""
