"""Pick the next cohort of a real phase I trial, and then a batch from a large pool.

The trial's counts and prior are from Neuenschwander, Branson and Gsponer (2008), "Critical aspects
of the Bayesian approach to phase I cancer trials", Statistics in Medicine 27, 2420.
"""

import time

import torch
from botorch.optim import optimize_acqf_discrete
from torch.distributions import LogNormal, Normal

from botorch_bfap import ParametricModel, Predictions, qBFAPInformationGain
from botorch_bfap.design import safe_doses, specs

DOSES = torch.tensor([1, 2.5, 5, 10, 15, 20, 25, 30, 40, 50, 75, 100, 150, 200, 250])[:, None]
GIVEN = [1] * 3 + [2.5] * 4 + [5] * 5 + [10] * 4 + [25] * 2
TOXIC = [0] * 16 + [1, 1]


def next_cohort() -> None:
    spec = specs.dose_toxicity(250, intercept=Normal(2.15, 0.84), slope=LogNormal(0.52, 0.8))
    model = ParametricModel(spec, GIVEN, TOXIC)
    toxicity = model.summary(lambda theta: spec.likelihood(theta, DOSES).mean)
    safety = safe_doses(model, DOSES, given=GIVEN, limit=0.33, risk=0.25)

    print("The phase I trial of Neuenschwander, Branson and Gsponer (2008), Statistics in Medicine")
    print(f"27, 2420, after {len(GIVEN)} patients and {sum(TOXIC)} toxicities.\n")
    print("dose (mg)  toxicity    95% interval  P(toxicity > 0.33)")
    for i, dose in enumerate(DOSES[:, 0]):
        print(
            f"{dose:9g}  {toxicity.mean[i]:8.3f}  {toxicity.lower[i]:.3f} to "
            f"{toxicity.upper[i]:.3f}  {safety.probability[i]:18.3f}"
            + ("  allowed" if safety.allowed[i] else "")
        )

    safe = DOSES[safety.allowed]
    targets = {"posterior MI": None, "predictive MI": Predictions(DOSES)}
    gains = {
        name: qBFAPInformationGain(model, target=target).estimate(safe[:, None], counts=3)
        for name, target in targets.items()
    }
    print("\nWhat a cohort of three would reveal, in nats, where P(toxicity > 0.33) < 0.25:\n")
    print("dose (mg)" + "".join(f"{name:>20}" for name in gains))
    for i, dose in enumerate(safe[:, 0]):
        cells = (f"{gain.value[i]:.5f} ± {gain.error[i]:.5f}" for gain in gains.values())
        print(f"{dose:9g}" + "".join(f"{cell:>20}" for cell in cells))
    print()
    for name, gain in gains.items():
        print(f"Best next cohort by {name}: {safe[gain.value.argmax(), 0]:g} mg")


def batch_from_pool(patients: int = 20_000, features: int = 4, q: int = 16) -> None:
    generator = torch.Generator().manual_seed(0)
    pool = torch.randn(patients, features, generator=generator, dtype=torch.float64)
    seen = torch.randn(20, features, generator=generator, dtype=torch.float64)
    slopes = torch.randn(features, generator=generator, dtype=torch.float64)
    responded = torch.bernoulli((seen @ slopes).sigmoid(), generator=generator)
    model = ParametricModel(specs.logistic_regression(features), seen, responded)

    start = time.perf_counter()
    batch, _ = optimize_acqf_discrete(qBFAPInformationGain(model), q=q, choices=pool)
    seconds = time.perf_counter() - start

    judge = qBFAPInformationGain(model, seed=1)
    chosen = judge.estimate(batch)
    random = judge.estimate(pool[torch.randperm(patients, generator=generator)[:q]])
    lead = chosen - random
    print(f"\nPicked {q} of {patients:,} simulated patients in {seconds:.1f} s.\n")
    for name, gain in {"chosen batch": chosen, "random batch": random, "difference": lead}.items():
        print(f"{name:>12}: {gain.value:.3f} ± {gain.error:.3f} nats")


if __name__ == "__main__":
    next_cohort()
    batch_from_pool()
