"""Put calls in an order that can be run. No TensorFlow."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from heapq import heappop, heappush
from typing import TypeVar

Key = TypeVar("Key", bound=Hashable)


def in_running_order(needs: Mapping[Key, Iterable[Key]]) -> Iterator[Key]:
    """Each key after those that it needs. Of several that are ready, the first listed goes first.

    A key is left out if it can never run: it waits for a cycle, or for something that is no key.
    """
    keys = list(needs)
    positions = {key: n for n, key in enumerate(keys)}
    sorter = TopologicalSorter(needs)
    with suppress(CycleError):  # the sorter still hands out all that no cycle blocks
        sorter.prepare()
    ready: list[int] = []  # a heap of positions
    while True:
        for key in sorter.get_ready():
            if key in positions:
                heappush(ready, positions[key])
        if not ready:
            return
        first = keys[heappop(ready)]
        yield first
        sorter.done(first)
