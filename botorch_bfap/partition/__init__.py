"""The best-first partition of the outcome space, with a posterior state per region."""
