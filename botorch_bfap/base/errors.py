"""Refusals of problems that the estimator cannot resolve."""

import torch
from torch import Tensor


class UnresolvedError(RuntimeError):
    """The model or batch is beyond the estimator, so any number would mislead."""


def refuse_rounded(log_likelihood: Tensor) -> None:
    """Raise if float32 log likelihoods are so large that rounding swamps their differences."""
    if log_likelihood.dtype == torch.float32:
        size = log_likelihood.detach().abs().median()
        if 1e5 < size < 1e20:
            raise UnresolvedError(
                f"Log likelihoods reach {float(size):.1e}, which float32 cannot resolve. "
                "Build the model with dtype=torch.float64, the default."
            )
