import torch
from torch.distributions import Normal

from botorch_bfap import ModelSpec, information_gain


def test_linear_gain_matches_closed_form():
    spec = ModelSpec({"w": Normal(torch.zeros(2), 1.0)}, lambda t, X: Normal(X @ t["w"], 1.0))
    assert abs(information_gain(spec, None, torch.eye(2)) - 0.6931) < 0.005
