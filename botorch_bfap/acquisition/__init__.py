"""The BoTorch model and acquisition function."""
