"""The package's own exception."""


class UnresolvedError(RuntimeError):
    """The model or batch is beyond the estimator, so any number would mislead."""
