"""Gains for BoTorch's own models: Gaussian processes, and ensembles."""
