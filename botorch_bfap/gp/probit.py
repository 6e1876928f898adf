"""Information in labels y ~ Bernoulli(Phi(f)), where the latent values f are Gaussian."""

import math

import numpy as np
import torch
from torch import Tensor

from botorch_bfap.base.numerics import arange, safe_log


def normal_cdf(x: Tensor) -> Tensor:
    return torch.erfc(x * -(0.5**0.5)) / 2


def label_information(mean: Tensor, variance: Tensor) -> Tensor:
    """I(f; y) for `C x 1` latent values f ~ N(mean, variance) and y ~ Bernoulli(Phi(f))."""
    grid = (arange(41, mean) - 20) * 0.35
    # A label's entropy is nearly a Gaussian bump in f, and the grid follows it times f's density.
    shrink = 1 / (1 + 0.8 * variance)
    sd = variance.clamp_min(torch.finfo(mean.dtype).tiny ** 0.5).sqrt()
    z = -0.8 * mean * sd * shrink + grid * shrink.sqrt()
    mass = (-z.square() / 2).exp() * shrink.sqrt() * (0.35 / math.sqrt(2 * math.pi))
    within = (mass * _entropy(mean + sd * z)).sum(-1, keepdim=True)
    return _entropy(mean * (1 + variance).rsqrt()) - within


def _entropy(probit: Tensor) -> Tensor:
    rare = normal_cdf(-probit.abs())
    return -rare * safe_log(rare) - (1 - rare) * torch.log1p(-rare)


def pair_information(h: Tensor, k: Tensor, correlation: Tensor) -> Tensor:
    """The information between the signs of two correlated unit normals, with means h and k.

    The signs' covariance is the integral of the bivariate density over the correlation.
    """
    angle, squares, product = correlation.asin(), (h * h + k * k) / 2, h * k
    covariance = torch.zeros_like(angle)
    for node, weight in zip(*np.polynomial.legendre.leggauss(3)):
        sine = (angle * ((node + 1) / 2)).sin()
        exponent = (product * sine - squares) / (1 - sine * sine)
        covariance = covariance + weight * exponent.clamp_min(-80).exp()
    covariance = covariance * angle / (4 * math.pi)
    total = torch.zeros_like(angle)
    for a, b in ((1, 1), (1, -1), (-1, 1), (-1, -1)):
        apart = normal_cdf(a * h) * normal_cdf(b * k) + 1e-18
        change = (a * b * covariance / apart).clamp_min(1e-6 - 1)
        total = total + apart * ((1 + change) * change.log1p() - change)
    return total
