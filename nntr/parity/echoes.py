"""Which of a candidate's tensors equal the golden's to the last bit, as only copies do."""

from collections import Counter

import numpy as np

from nntr.trace.base import Trace

ECHO_VALUES = 32  # fewer values than this can agree to the last bit by chance
EVERYTHING = "every value"


def echoes(golden: Trace, candidate: Trace) -> list[str]:
    """Everything, or else those layers' gradients that do."""
    equal: Counter[str] = Counter()
    differing: set[str] = set()
    for iteration in range(candidate.iterations):
        expected = golden.frame(iteration)
        for key, got in candidate.frame(iteration).items():
            slot, parts = golden.graph.slots[key], {EVERYTHING}
            if slot.kind == "gradient":
                parts.add(f"every gradient of {slot.layer}")
            if key not in expected or parts <= differing:
                continue
            if np.array_equal(got, expected[key]):
                equal.update(dict.fromkeys(parts, int(np.count_nonzero(got))))
            else:
                differing |= parts
    found = [part for part, n in equal.items() if n >= ECHO_VALUES and part not in differing]
    return [EVERYTHING] if EVERYTHING in found else found
