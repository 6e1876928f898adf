"""Priors, and the coordinates in which they are integrated."""
