"""Translates torchdiffeq's arguments into those of `solve`."""
