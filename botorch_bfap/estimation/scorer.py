"""Score posteriors under a target, against the root."""

from dataclasses import dataclass

import torch
from torch import Tensor

from botorch_bfap.beliefs.root import FOLDS, Nodes, Root
from botorch_bfap.partition.plan import Plan
from botorch_bfap.partition.posteriors import LocalNodes, Posteriors
from botorch_bfap.targets.target import Belief, Lens

#: The standard error worth reaching for MI about all parameters: absolute, and relative.
ACCURACY = (0.0027, 0.0027)


@dataclass(frozen=True)
class _Before:
    """The root as one set of nodes sees it."""

    values: Tensor  # N x F
    controls: Tensor  # N x c
    baseline: Tensor  # the score, then the mean of each control
    folds: Tensor  # the score on each fold


class Scorer:
    """Maps P posteriors to columns: the gain, controls of mean zero, and the gain on each fold."""

    def __init__(self, root: Root, lens: Lens | None, plan: Plan) -> None:
        self.root, self.lens, self.plan = root, lens, plan
        self._before: dict[tuple[int, int], tuple[Nodes, _Before]] = {}
        self.controls = max(0, plan.coarse // 4 - 1)
        self.controls = self.before(root.shared(plan.shared, plan.seed)).controls.shape[1]

    def goal(self, value: Tensor) -> Tensor:
        """The standard error to aim for. Small gains get a relative one, so that they rank."""
        absolute, relative = self.lens.accuracy if self.lens else ACCURACY
        size = (value.square() + 1e-24).sqrt()
        return 1 / (1 / (absolute + relative * size) + 1 / (0.03 * size)) + 1e-11

    def _controls(self, nodes: Nodes | LocalNodes, values: Tensor | None) -> Tensor:
        controls = self.root.controls(nodes.z, nodes.log_density)
        if self.root.dim > self.plan.coarse // 8:
            controls = controls[..., :2]
        if self.lens and self.lens.controls and values is not None:
            controls = torch.cat(
                [self.lens.controls(values).reshape(*nodes.z.shape[:-1], -1), controls], -1
            )
        return controls[..., : self.controls]

    def before(self, nodes: Nodes) -> _Before:
        key = (id(nodes), len(nodes))
        if key not in self._before:
            with torch.inference_mode(False), torch.no_grad():
                self._before[key] = nodes, self._look(nodes)
        return self._before[key][1]

    def _look(self, nodes: Nodes) -> _Before:
        if self.lens is None:
            controls = self._controls(nodes, None)
            zeros = controls.new_zeros(FOLDS)
            return _Before(zeros, controls, torch.cat([zeros[:1], nodes.weights @ controls]), zeros)
        values = self.lens.read({name: value[None] for name, value in nodes.theta.items()})
        controls = self._controls(nodes, values)
        score = folds = self.lens.score(Belief([(nodes.weights[None, None], values)]))
        if not self.root.is_finite:
            weights = FOLDS * nodes.weights.reshape(FOLDS, 1, -1)
            folds = self.lens.score(Belief([(weights, values[0].unflatten(0, (FOLDS, -1)))]))
        baseline = torch.cat([score, nodes.weights @ controls])
        return _Before(values[0], controls, baseline, folds.expand(FOLDS))

    def _score(self, posteriors: Posteriors, shared: Tensor, local: Tensor | None) -> Tensor:
        if self.lens is None:
            return posteriors.divergence
        parts = [] if posteriors.shared is None else [(posteriors.shared[None], shared[None])]
        if posteriors.local is not None and local is not None:
            parts.append((posteriors.local[:, None], local))
        return self.lens.score(Belief(parts))

    def __call__(self, posteriors: Posteriors, shared: Nodes, *, audit: bool) -> Tensor:
        before, nodes = self.before(shared), posteriors.nodes
        local = self.lens.read(nodes.theta) if self.lens and nodes else None
        controls = posteriors.mean(before.controls, lambda own: self._controls(own, local))
        score = self._score(posteriors, before.values, local)
        columns = torch.cat([score[:, None], controls], -1) - before.baseline
        if self.lens and posteriors.local is not None:
            # On shared nodes, the root's error cancels the regions'. On local ones it would not.
            finer = self.before(self.root.shared(self.lens.finer * len(shared), self.plan.seed + 1))
            reliance = posteriors.local.sum(-1)
            columns = columns - reliance[:, None] * (finer.baseline - before.baseline)
        if not audit:
            return columns
        if self.root.is_finite:
            return torch.cat([columns, columns[:, :1].expand(-1, FOLDS)], -1)
        size, each = len(shared) // FOLDS, []
        with torch.no_grad():
            for fold in range(FOLDS):
                part = slice(fold * size, (fold + 1) * size)
                replicate = posteriors.replicate(part, FOLDS, fold % 2)
                drift = before.folds[fold] - before.baseline[0]
                if posteriors.local is not None:
                    drift = drift * (1 - posteriors.local.sum(-1))
                change = self._score(replicate, before.values[part], local) - score - drift
                each.append(columns[:, 0] + change)
        return torch.cat([columns, torch.stack(each, -1)], -1)
