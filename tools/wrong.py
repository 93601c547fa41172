"""`make wrong`: PyTorch ports with one bug each. None whose bug moves a tensor by 2% may pass.

Usage: python -m tools.wrong COUNT [FIRST_SEED]

A seed stands for one golden and its ports, so `python -m tools.wrong 10 SEED` repeats a case.
"""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache
from itertools import islice
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np
import torch

import nntr
from nntr.candidates.files import ReadyTensors
from nntr.parity.allowance import Tolerance
from nntr.parity.verdict import judge
from recorder.quiet import quietly
from tools.hard_goldens import KINDS, hard_golden
from tools.parallel import in_shares
from tools.switched_port import SWITCHES, Bug, train
from tools.switched_port.switches import BY_HAND

Arrays = dict[str, Any]

PORTS_PER_GOLDEN = 10
ATTEMPTS_PER_GOLDEN = 300
FORBIDDEN, NOTICEABLE = 0.02, 1e-3  # shares of a tensor's largest value
ROUNDING = 1e-6  # a share up to this is no movement
FACTORS = (0.5, 2.0, -1.0, 0.9, 1.03, 1.003)
WAYS_TO_DUMP = ("probabilities-for-logits",)  # an output after its activation is no bug in itself
STATUSES = ("mismatch", "inconclusive", "pass")


class Outcome(NamedTuple):
    seed: int
    kind: str
    bug: Bug
    form: str
    moved: float
    tensor: str  # the one that moved most
    status: str

    def passed_beyond(self, share: float) -> bool:
        return self.status == "pass" and self.moved > share

    def __str__(self) -> str:
        return (
            f"seed {self.seed} ({self.kind}): {self.status} with {self.bug}, giving {self.form};"
            f" {self.tensor} moved by {self.moved:.2g}"
        )


def verdict(golden: Any, arrays: Arrays) -> str:
    """The status alone, without the slow diagnosis."""
    with ReadyTensors(arrays, (), Tolerance()).submit(golden) as submission:
        return judge(golden, submission.trace).result.status


def forms(golden: Any, addresses: list[str], random: Random) -> dict[str, list[str]]:
    """The subsets of its tensors that a port might give, by name."""
    graph = golden.graph
    slots = {address: graph.slots[address.partition("/")[2]] for address in addresses}
    final, layer = graph.losses[0].inputs[0], random.choice(graph.nodes).name

    def having(wanted: Callable[[Any], bool]) -> list[str]:
        return [address for address, slot in slots.items() if wanted(slot)]

    def within(iteration: int, given: list[str]) -> list[str]:
        return [address for address in given if address.startswith(f"{iteration}/")]

    outputs, weights = having(lambda s: s.tensor == "output"), having(lambda s: s.kind == "weight")
    subsets = {
        "everything": addresses,
        "outputs": outputs,
        "the first outputs": within(0, outputs),
        "the final output": having(lambda s: s.key == final),
        "the first final output": [f"0/{final}"],
        "probabilities": having(lambda s: s.tensor == "probabilities"),
        "gradients": having(lambda s: s.kind == "gradient"),
        "dx": having(lambda s: s.kind == "dx"),
        "weights": weights,
        "the last weights": within(golden.iterations - 1, weights),
        "losses": having(lambda s: s.kind == "loss"),
        "all but dx": having(lambda s: s.kind != "dx"),
        "all but weights": having(lambda s: s.kind != "weight"),
        "one iteration": within(random.randrange(golden.iterations), addresses),
        "one layer": having(lambda s: s.layer == layer),
        "a few tensors": random.sample(addresses, random.randint(1, 4)),
        "a random third": random.sample(addresses, len(addresses) // 3),
    }
    return {name: subset for name, subset in subsets.items() if subset}


def random_bug(graph: Any, random: Random) -> Bug:
    """A switch that fits the model, in one layer or in all."""
    # Most switches are in layers, so the loss and the optimizer get a share of their own.
    layers = [node for node in graph.nodes if node not in graph.losses]
    places = random.choices(
        [
            [(node.spec.type, node.name) for node in layers],
            [(node.spec.type, node.name) for node in graph.losses],
            [(graph.model.optimizer.type, None)],
        ],
        [8, 1, 1],
    )[0]
    fitting = [(id, name) for id, types in SWITCHES.items() for t, name in places if t in types]
    id, layer = random.choice([switch for switch in fitting if switch[0] not in WAYS_TO_DUMP])
    everywhere = random.random() < 0.2
    return Bug(id, None if everywhere else layer, random.choice(FACTORS))


def movement(wrong: Arrays, right: Arrays, exact: Arrays) -> dict[str, float]:
    """How far each tensor is from the right one, as a share of that one's largest value.

    A tensor that is zero in the float64 run `exact`, but for rounding, is left aside.
    """
    shares = {}
    for address, values in wrong.items():
        largest = float(np.abs(right[address]).max())
        if largest >= np.finfo("float32").tiny and np.abs(exact[address]).max() > 1e-6 * largest:
            difference = np.abs(values.astype("float64") - right[address]).max()
            shares[address] = float(difference / largest) if np.isfinite(difference) else np.inf
    return shares


def wrong_ports(seed: int, folder: Path) -> Iterator[Outcome]:
    """Judge ports of this seed's golden, passing over those whose bug moves nothing."""
    random, kind = Random(seed), KINDS[seed % len(KINDS)]
    golden = nntr.load(hard_golden(kind, random, folder / f"seed{seed}"))
    exact = train(golden, dtype=torch.float64)
    # The two backward passes round differently, and training can amplify that.
    unswitched = cache(lambda by_hand: train(golden, by_hand=by_hand))
    for _ in range(ATTEMPTS_PER_GOLDEN):
        bug = random_bug(golden.graph, random)
        arrays = train(golden, bug)
        shares = movement(arrays, unswitched(bug.id in BY_HAND), exact)
        moved = {address for address, share in shares.items() if share > ROUNDING}
        subsets = forms(golden, list(arrays), random)
        if showing := [name for name, subset in subsets.items() if moved.intersection(subset)]:
            form = random.choice(showing)
            most = max(subsets[form], key=lambda address: shares.get(address, 0.0))
            status = verdict(golden, {address: arrays[address] for address in subsets[form]})
            yield Outcome(seed, kind, bug, form, shares[most], most, status)


def _run(share: slice, quotas: list[tuple[int, int]]) -> list[Outcome]:
    outcomes = []
    torch.set_num_threads(1)
    with quietly():
        for seed, quota in quotas[share]:
            with TemporaryDirectory() as folder:
                for outcome in islice(wrong_ports(seed, Path(folder)), quota):
                    outcomes.append(outcome)
                    if outcome.passed_beyond(FORBIDDEN):
                        print(outcome, flush=True)
    return outcomes


def totals(outcomes: list[Outcome]) -> str:
    rows: list[list[Any]] = [["golden", *STATUSES, f"pass > {FORBIDDEN}", f"pass > {NOTICEABLE}"]]
    for kind in (*KINDS, "all"):
        own = [outcome for outcome in outcomes if kind in (outcome.kind, "all")]
        statuses = Counter(outcome.status for outcome in own)
        beyond = [sum(o.passed_beyond(share) for o in own) for share in (FORBIDDEN, NOTICEABLE)]
        rows.append([kind, *(statuses[status] for status in STATUSES), *beyond])
    return "\n".join(f"{name:10}" + "".join(f"{n:>14}" for n in rest) for name, *rest in rows)


def main(count: int, first: int = 0) -> int:
    quotas = [min(left, PORTS_PER_GOLDEN) for left in range(count, 0, -PORTS_PER_GOLDEN)]
    outcomes = in_shares(_run, list(enumerate(quotas, first)))
    print(f"{len(outcomes)} PyTorch ports with one bug each, on {len(quotas)} random goldens")
    print(totals(outcomes))
    return int(any(outcome.passed_beyond(FORBIDDEN) for outcome in outcomes))


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
