"""List the faults that could sit in some nodes, and build a network and optimizer with them."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from nntr.faults import catalogue
from nntr.faults.base import Fault, Misreading, Site, Stage, Tampering, Variant
from nntr.layers import LAYERS, Layer
from nntr.layers.cells import CELLS, Cell
from nntr.layers.recurrent import CellLayout
from nntr.spec.graph import Graph, Node
from nntr.train.network import Network
from nntr.train.optimizers import OPTIMIZERS, Optimizer

OPTIMIZER = ""  # stands for the optimizer among the names of layers


class Injection(NamedTuple):
    fault: type[Fault]
    places: dict[str, Variant]  # by layer
    number: float | None = None  # of a fitted variant

    @property
    def variant(self) -> Variant:
        return next(iter(self.places.values()))

    @property
    def stage(self) -> Stage:
        return self.variant.stage or self.fault.stage

    @property
    def wraps(self) -> bool:
        return issubclass(self.fault, Tampering)

    @property
    def detail(self) -> str:
        return self.variant.detail.replace("{}", f"{self._number():.6g}")

    def _number(self) -> float:
        fit = self.variant.fit
        return self.number if self.number is not None else fit.example if fit else 0.0

    def settings(self, place: str) -> dict[str, Any]:
        variant = self.places[place]
        return variant.settings | ({variant.fit.attribute: self._number()} if variant.fit else {})


def injections(
    graph: Graph, nodes: Sequence[Node], faults: Sequence[type[Fault]] = catalogue.FAULTS
) -> Iterator[Injection]:
    """Every variant in each node, and in all nodes of a type at once, since they share code."""
    for fault in faults:
        if fault.stage == "update":
            kind = OPTIMIZERS[graph.model.optimizer.type]
            if graph.trained and issubclass(kind, HOSTS[fault] or Optimizer):
                site = Site(graph, graph.nodes[0], graph.model.optimizer)
                yield from (Injection(fault, {OPTIMIZER: v}) for v in fault.variants(site))
            continue
        alike: dict[tuple[str, str, Stage | None], dict[str, Variant]] = {}
        for node in nodes:
            if _can_host(node, fault):
                for variant in fault.variants(Site(graph, node, node.spec)):
                    kin = node.spec.type, variant.detail, variant.stage
                    alike.setdefault(kin, {})[node.name] = variant
                    yield Injection(fault, {node.name: variant})
        if HOSTS[fault] is not Network:
            yield from (Injection(fault, places) for places in alike.values() if len(places) > 1)


def _overridden(fault: type[Fault]) -> type | None:
    if issubclass(fault, Tampering | Misreading):
        return None
    return next(base for base in fault.__mro__ if not issubclass(base, Fault))


HOSTS = {fault: _overridden(fault) for fault in catalogue.FAULTS}  # the correct class, if any


def _can_host(node: Node, fault: type[Fault]) -> bool:
    host, layer = HOSTS[fault], LAYERS[node.spec.type]
    if host is None or host is Network:
        return True
    if issubclass(host, Cell):
        return issubclass(layer, CellLayout) and issubclass(CELLS[node.spec.cell], host)  # type: ignore[attr-defined]
    return issubclass(layer, host)


def build(
    graph: Graph, faults: Sequence[Injection], dtype: Any, nodes: Sequence[Node] | None = None
) -> tuple[Network, Optimizer]:
    chosen = list(graph.nodes if nodes is None else nodes)
    layers = {
        node.name: _layer(node, here)
        for node in chosen
        if (here := [injection for injection in faults if node.name in injection.places])
    }
    wiring = [(i, place) for i in faults if HOSTS[i.fault] is Network for place in i.places]
    network = _mixed(Network, wiring)(graph, dtype, chosen, layers)
    updates = [(injection, OPTIMIZER) for injection in faults if OPTIMIZER in injection.places]
    optimizer = _mixed(OPTIMIZERS[graph.model.optimizer.type], updates)(graph)
    optimizer.spec = _misread(optimizer.spec, updates)
    return network, optimizer


Placed = list[tuple[Injection, str]]


def _layer(node: Node, faults: list[Injection]) -> Layer:
    placed = [(injection, node.name) for injection in faults]
    layer = _mixed(LAYERS[node.spec.type], placed)(_misread(node.spec, placed))
    if isinstance(layer, CellLayout):
        layer.cell = _mixed(layer.cell, placed)
    for injection in faults:
        if issubclass(injection.fault, Tampering):
            layer = injection.fault(layer, injection.settings(node.name))
    return layer


def _misread(spec: Any, placed: Placed) -> Any:
    for injection, place in placed:
        if issubclass(injection.fault, Misreading):
            spec = replace(spec, **injection.settings(place))
    return spec


def _mixed(correct: type, placed: Placed) -> Any:
    """`correct` with the overrides of those faults that subclass it, or one of its bases."""
    bases = []
    settings: dict[str, Any] = {}
    for injection, place in placed:
        if (host := HOSTS[injection.fault]) and issubclass(correct, host):
            bases.append(injection.fault)
            settings |= injection.settings(place)
    if not bases:
        return correct
    # The fault of the most specific host comes first, or Python finds no method order.
    bases.sort(key=lambda fault: -len(fault.__mro__))
    return type(correct.__name__, tuple(dict.fromkeys([*bases, correct])), settings)
