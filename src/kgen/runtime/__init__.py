"""Carries out plans, on a GPU or on the emulator."""
