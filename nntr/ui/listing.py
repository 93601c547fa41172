"""`nntr inspect`: a trace as a table."""

from collections.abc import Iterator

from nntr.trace.base import INITIAL, Trace, address


def listing(trace: Trace) -> Iterator[str]:
    """The heading, then one block of lines per iteration."""
    slots = trace.graph.slots.values()
    names = max(len(address(INITIAL, slot.key)) for slot in slots)
    shapes = max(len(str(slot.shape)) for slot in slots)
    row = f"{{:{names}}}  {{:{shapes}}}  {{:>10}}  {{:>11}}  {{:>11}}"
    yield row.format("address", "shape", "offset", "min", "max")
    for iteration in range(INITIAL, trace.iterations):
        lines = []
        for key, array in trace.frame(iteration).items():
            offset = trace.offset(iteration, key)
            ends = f"{array.min():.4g}", f"{array.max():.4g}"
            place = "-" if offset is None else offset
            lines.append(row.format(address(iteration, key), str(array.shape), place, *ends))
        yield "\n".join(lines)
