"""From a question to a decision: how many subjects where, what that buys, and whether it is safe.

The plots are in `botorch_bfap.design.plots`, which needs matplotlib.
"""

from botorch_bfap.design import specs
from botorch_bfap.design.allocation import Allocation, allocate
from botorch_bfap.design.answers import (
    Answer,
    SampleSize,
    expected_sd,
    expected_width,
    probability_correct,
    sample_size,
)
from botorch_bfap.design.results import Average, Results
from botorch_bfap.design.safety import Safety, safe_doses
from botorch_bfap.design.simulation import Trial, replay, simulate

__all__ = [
    "Allocation",
    "Answer",
    "Average",
    "Results",
    "Safety",
    "SampleSize",
    "Trial",
    "allocate",
    "expected_sd",
    "expected_width",
    "probability_correct",
    "replay",
    "safe_doses",
    "sample_size",
    "simulate",
    "specs",
]
