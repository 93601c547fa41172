"""Scale seeded inputs so that they saturate neither the gates nor the outputs."""

from nntr.trace.base import Array
from nntr.trace.weakness import saturation
from recorder.run.capture import Capture
from recorder.run.preparation import Setup

SCALES = (0.3, 0.1, 0.03, 0.01, 0.001, 3, 10, 100)  # tried in turn, after 1


def avoid_saturation(setup: Setup, capture: Capture) -> None:
    """Change the seeded inputs in both, if some scale has fewer saturated layers than they do."""

    def saturated_layers(inputs: dict[str, Array]) -> int:
        return len(list(saturation(setup.graph, capture.preview(inputs))))

    fewest = saturated_layers(setup.x) if setup.scalable else 0
    chosen = 1.0
    for scale in SCALES:
        if fewest and (layers := saturated_layers(setup.scaled_inputs(scale))) < fewest:
            fewest, chosen = layers, scale
    if chosen != 1:
        setup.x = setup.scaled_inputs(chosen)
        capture.feeds |= setup.x
        setup.plan.note(
            f"Seeded inputs are scaled by {chosen:g}, or they would saturate the model."
        )
