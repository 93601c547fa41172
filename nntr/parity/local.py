"""Node by node: each tensor against a float64 replay from the candidate's own inputs."""

import math

import numpy as np

from nntr.layers.losses import Loss
from nntr.parity import tolerance as rules
from nntr.parity.evidence import Evidence, Moment, Scope
from nntr.parity.locate import causal_order, describe
from nntr.parity.measure import distances, gap, magnitudes
from nntr.parity.replay import Noise, Replay
from nntr.parity.results import Mismatch
from nntr.parity.tolerance import Tolerance
from nntr.spec.basic import Embedding
from nntr.spec.graph import Slot
from nntr.spec.losses import CrossEntropy
from nntr.trace.base import Array, Frame
from nntr.train.network import Network
from nntr.train.optimizers import optimizer_for

STEP_MEMORY = 0.9  # a step that momentum cancels still carries the rounding of the ones before


class NodeCheck:
    """After `run`, the tables have a row per iteration and a column per key, in causal order."""

    def __init__(self, evidence: Evidence, tolerance: Tolerance) -> None:
        self.evidence, self.tolerance, self.rule = evidence, tolerance, tolerance.rule
        self.graph = graph = evidence.graph
        self.keys = causal_order(graph)
        self.columns = {key: column for column, key in enumerate(self.keys)}
        shape = (evidence.candidate.iterations, len(self.keys))
        self.error, self.allowed, self.scale = np.zeros((3, *shape))
        self.checked, self.noisy = np.zeros((2, *shape), bool)
        self.mismatches: dict[str, Mismatch] = {}  # the first of each tensor
        # Error over allowance per element, for the first wrong layer's first wrong phase.
        self.first_errors: Frame = {}
        self.stopped_at: int | None = None  # where a value that is not finite ended the check
        self._network = Network(graph, np.float64)
        self._replay = Replay(evidence, self._network, optimizer_for(graph))
        self._losses = {
            node.name: layer
            for node, layer in zip(graph.nodes, self._network.layers)
            if isinstance(layer, Loss)
        }
        self._noises: dict[Scope, Noise] = {}
        self._step_scales = dict.fromkeys(graph.trained, 0.0)
        self._step_share = self.rule.relative + rules.step_share(graph.model.optimizer)

    @property
    def wrong(self) -> Array:
        return self.checked & ~(self.error <= self.allowed)

    def slack(self, key: str) -> float:
        return self.rule.storage if key in self.graph.trained else 0.0

    def run(self, stop_at_first: bool = False) -> None:
        for iteration in range(len(self.error)):
            self._check(iteration, stop_at_first)
            if self.stopped_at is not None or (stop_at_first and self.mismatches):
                break

    def _check(self, iteration: int, stop_at_first: bool) -> None:
        moment, slots, trained = self.evidence.at(iteration), self.graph.slots, self.graph.trained
        keys = [key for key in self.keys if key in moment.got]
        if iteration > self.evidence.last_update:
            self._replay.optimizer = None
        if not keys:
            return
        backward = self._replay.optimizer is not None or any(
            slots[key].kind in ("dx", "gradient") for key in keys
        )
        computed = self._replay.frame(iteration, backward)
        steps = self._replay.steps
        for key, size in zip(steps, magnitudes(list(steps.values()))):
            self._step_scales[key] = max(size, STEP_MEMORY * self._step_scales[key])
        reference = self.evidence.golden.feeds(iteration) | moment.weights | computed
        sizes = dict(zip(reference, magnitudes(list(reference.values()))))
        errors: dict[str, float] = {}
        for updated in (False, True):
            group = [key for key in keys if (key in trained) == updated]
            pairs = [moment.got[key] for key in group], [reference[key] for key in group]
            errors.update(zip(group, distances(*pairs, self.rule.storage * updated)))

        rows = []
        for key in keys:
            error, scale = errors[key], self._step_scales[key] if key in trained else sizes[key]
            if key in computed:
                bound = self._bound(slots[key], scale, sizes, reference)
            else:  # a weight that nothing trains: only its storage may round it
                bound = 0.0 if self.tolerance.strict else self.rule.storage * scale
            asked = self.tolerance.relative * scale
            if error > max(bound, asked) and key in computed and math.isfinite(error):
                bound = self._with_noise(iteration, moment, key, reference[key], error, bound)
            allowed = max(bound, asked)
            rounding = self.slack(key) * sizes[key]
            noisy = bound + rounding > self.rule.too_noisy * scale and error + scale > 0
            rows.append((self.columns[key], error, allowed, scale, noisy and error <= allowed))
            if not error <= allowed < math.inf:
                self._record(iteration, key, (moment.got[key], reference[key]), allowed)
                if not math.isfinite(error):
                    rows[-1] = (self.columns[key], math.nan, allowed, scale, False)
                    self.stopped_at = iteration
                if stop_at_first or self.stopped_at is not None:
                    break
        columns, *values = map(list, zip(*rows))
        self.checked[iteration, columns] = True
        for table, row in zip((self.error, self.allowed, self.scale, self.noisy), values):
            table[iteration, columns] = row

    def _record(self, iteration: int, key: str, pair: tuple[Array, Array], allowed: float) -> None:
        if key in self.mismatches:
            return
        slack = self.slack(key)
        new = self.mismatches[key] = describe(
            self.graph, "node", iteration, key, pair, allowed, slack
        )
        first = next(iter(self.mismatches.values()))
        if (new.iteration, new.layer, new.phase) == (first.iteration, first.layer, first.phase):
            self.first_errors[key] = gap(*pair, slack) / (allowed + self.rule.underflow)

    def _bound(self, slot: Slot, scale: float, sizes: dict[str, float], frame: Frame) -> float:
        """The allowance that needs no noise replay."""
        rule, trace_format = self.rule, self.evidence.candidate.format
        if trace_format in rules.FORMAT_BOUNDS:
            return rules.format_bound(trace_format, sizes[slot.key])
        if slot.key in self.graph.trained:
            return self._step_share * scale + rule.underflow
        relative, unit = rule.relative, 1.0
        node = self.graph.node(slot.layer)
        if slot.kind == "loss":
            terms = sum(frame[key].size for key in node.weights.values())  # of a penalty
            relative = max(relative, rules.sum_share(terms))
            unit = max(1, sizes[node.inputs[0]]) if isinstance(node.spec, CrossEntropy) else 0
        elif slot.kind in ("gradient", "dx"):
            shares = [dx for consumers in node.consumers for dx in consumers]
            unit = max((self._derivative_unit(dx, sizes, frame) for dx in shares), default=0)
            if node.weights and not isinstance(node.spec, Embedding):
                unit *= max(1, *(sizes[key] for key in node.inputs))
            if slot.kind == "gradient":
                positions = max(_positions(frame[key]) for key in (node.inputs[0], node.outputs[0]))
                relative = max(relative, rules.sum_share(positions))
        return max(relative * scale, rule.floor * unit, rule.underflow)

    def _derivative_unit(self, dx: str, sizes: dict[str, float], frame: Frame) -> float:
        """A cross-entropy's derivative, however small, is a difference of numbers near one."""
        loss = self._losses.get(self.graph.slots[dx].layer)
        if loss and isinstance(loss.spec, CrossEntropy):
            return max(sizes[dx], loss.spec.loss_weight / loss.divisor(frame[dx]))
        return sizes[dx]

    def _with_noise(
        self, iteration: int, moment: Moment, key: str, reference: Array, error: float, bound: float
    ) -> float:
        """Run twins until one strays far enough to excuse the error, or none is left."""
        if self.evidence.candidate.format in rules.FORMAT_BOUNDS:
            return bound
        scope = self.evidence.scope([key], moment.got)
        if scope not in self._noises:
            self._noises[scope] = Noise(self.evidence, scope, self.rule)
        for allowance in self._noises[scope].allowances(iteration, key, reference):
            if math.isfinite(allowance):
                bound = max(bound, allowance)
            if error <= bound:
                break
        return bound


def _positions(tensor: Array) -> int:
    """How many terms a weight gradient sums: the batch times the steps, or times the pixels."""
    return tensor.size // (tensor.shape[1] if tensor.shape[1] > 1 else tensor.shape[3])
