"""Did a forward-only port fail a training golden merely because it ran inference?"""

import numpy as np
from msgspec.structs import replace

from nntr.layers import LAYERS
from nntr.parity.distances import distances, magnitudes
from nntr.parity.verdict import Verdict
from nntr.spec.basic import BatchNormalizationSpec
from nntr.train.network import Network

CLOSER = 0.01  # inference must leave no more than this share of the largest error


@np.errstate(all="ignore")
def inference_note(verdict: Verdict) -> str:
    """What to tell the user if so, and otherwise nothing."""
    _, evidence, policy, measurements = verdict
    golden, candidate, graph = evidence.golden, evidence.candidate, evidence.graph
    held = {key for n in range(candidate.iterations) for key in candidate.held(n)}
    if any(graph.slots[key].kind not in ("output", "loss") for key in held):
        return ""
    moving = {
        node.name: LAYERS[node.spec.type](replace(node.spec, statistics="moving"))
        for node in graph.nodes
        if isinstance(node.spec, BatchNormalizationSpec) and node.spec.statistics == "batch"
    }
    is_stateful = any(node.spec.loops_over_time and node.spec.running() for node in graph.nodes)
    ways = ["batch normalization on its moving statistics"] * bool(moving)
    ways += ["no training between calls"] * (is_stateful and candidate.iterations > 1)
    if not ways:
        return ""
    network, weights = Network(graph, np.float64, layers=moving), golden.weights_before(0)
    worst = max(m.error for row in measurements.iterations for m in row.values() if m.wrong)
    for iteration, measured in enumerate(measurements.iterations):
        frame = network.propagate(weights, golden.feeds(iteration), backward=False)
        weights = {key: frame.get(key, weight) for key, weight in weights.items()}
        for key, got in candidate.frame(iteration).items():
            if key in measured:
                [error], [size] = distances([got], [frame[key]]), magnitudes([frame[key]])
                drift = policy.for_drift(size, measured[key].allowed).size
                if not error <= min(
                    drift, measured[key].allowed + CLOSER * worst + policy.printing(size)
                ):
                    return ""
    return (
        f"The candidate ran inference ({' and '.join(ways)}), but this golden trains. "
        "To check a port for inference, leave it as it is and record without --train."
    )
