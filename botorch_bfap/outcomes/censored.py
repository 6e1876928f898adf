"""Outcomes that are recorded at a limit when they fall beyond it."""

from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, Exponential, LogNormal, Normal, Weibull, constraints

from botorch_bfap.base.numerics import safe_log
from botorch_bfap.outcomes.continuous import WeibullLaw


class Censored(Distribution):
    """An outcome recorded at `lower` or `upper` when it falls beyond that limit.

    Args:
        distribution: The law before censoring. It needs a `cdf`.
        lower: The detection limit: a number, one per row, or None.
        upper: The end of follow-up: a number, one per row, or None.
    """

    arg_constraints: dict[str, constraints.Constraint] = {}  # noqa: RUF012

    def __init__(
        self,
        distribution: Distribution,
        *,
        lower: Tensor | float | None = None,
        upper: Tensor | float | None = None,
    ) -> None:
        if not isinstance(distribution, Distribution) or type(distribution).cdf is Distribution.cdf:
            raise TypeError(
                f"distribution is a {type(distribution).__name__}, which has no cdf. "
                "Censor a distribution that has one, or subclass yours to add it."
            )
        if isinstance(lower, int | float) and isinstance(upper, int | float) and lower >= upper:
            raise ValueError(f"lower is {lower} and upper is {upper}. Pass lower < upper.")
        self.distribution, self.lower, self.upper = distribution, lower, upper
        limits = (limit.shape for limit in (lower, upper) if isinstance(limit, Tensor))
        shape = torch.broadcast_shapes(distribution.batch_shape, *limits)
        super().__init__(shape, validate_args=False)

    @property
    def support(self) -> constraints.Constraint | None:
        return self.distribution.support

    @property
    def mean(self) -> Tensor:
        """The mean before censoring: the limits describe the recording, not the subject."""
        return self.distribution.mean.expand(self.batch_shape)

    def expand(self, batch_shape: Any, _instance: Any = None) -> "Censored":
        return Censored(self.distribution.expand(batch_shape), lower=self.lower, upper=self.upper)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self._clip(self.distribution.expand(self.batch_shape).sample(sample_shape))

    def icdf(self, value: Tensor) -> Tensor:
        return self._clip(self.distribution.icdf(value))

    def log_prob(self, value: Tensor) -> Tensor:
        law = self.distribution
        # torch's Weibull density overflows at far-out nodes, which makes its gradient NaN.
        result = (WeibullLaw(*WeibullLaw.read(law)) if type(law) is Weibull else law).log_prob(
            value
        )
        for limit, side in ((self.lower, -1), (self.upper, 1)):
            if limit is not None:
                # A limit made from `value` would have `vmap` repeat the tail for every outcome.
                limit = torch.as_tensor(limit, dtype=value.dtype, device=value.device)
                finite = limit.nan_to_num(posinf=1.0, neginf=1.0)
                # Data and limit may have been rounded to float32 on different routes.
                beyond, slack = side * (value - limit), 2e-7 * finite.abs()
                tail = _log_tail(self.distribution, finite, side)
                barred = torch.zeros_like(beyond).masked_fill(beyond > slack, -torch.inf)
                result = torch.where(beyond >= -slack, tail, result) + barred
        return result

    def _clip(self, value: Tensor) -> Tensor:
        if self.lower is not None:
            value = value.maximum(value.new_zeros(()) + self.lower)
        if self.upper is not None:
            value = value.minimum(value.new_zeros(()) + self.upper)
        return value


def _log_tail(law: Distribution, limit: Tensor, side: int) -> Tensor:
    """log P(y >= limit) for side 1 and log P(y <= limit) for side -1, exact far into the tail."""
    if isinstance(law, LogNormal):
        return _log_tail(law.base_dist, safe_log(limit), side)
    if isinstance(law, Normal):
        z = side * (limit - law.loc) / (law.scale * 2**0.5)
        far = z.clamp_min(0)
        inner = torch.erfc(z.clamp_max(0)) * torch.special.erfcx(far)
        return (inner / 2).log() - far * far
    if isinstance(law, Exponential):
        hazard = law.rate * limit
    elif isinstance(law, Weibull):
        hazard = ((safe_log(limit) - law.scale.log()) * law.concentration).clamp_max(60).exp()
    elif law.support is not None and law.support.is_discrete and side == 1:
        return safe_log(1 - law.cdf(limit - 1))
    else:
        return safe_log(1 - law.cdf(limit) if side == 1 else law.cdf(limit))
    return -hazard if side == 1 else safe_log(-torch.expm1(-hazard))
