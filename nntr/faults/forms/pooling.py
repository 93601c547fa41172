"""Faults inside a pooling layer."""

from nntr.faults.base import Fault
from nntr.faults.site import Site
from nntr.layers.spatial import Pooling
from nntr.spec.base import Shape
from nntr.spec.spatial import Pooling2DSpec, Window
from nntr.trace.base import Array


class PoolingFault(Fault):
    @classmethod
    def fits(cls, site: Site) -> bool:
        return isinstance(site.spec, Pooling2DSpec)

    def winners(self, tied: Array, shares: Array) -> Array:
        return shares

    def average_shares(self, real: Array, shares: Array) -> Array:
        return shares

    def spread(self, dy: Array, shares: Array, window: Window, x: Shape) -> tuple[Array, Array]:
        """The dy and the shares that the backward pass spreads over each window."""
        return dy, shares


class FaultyPooling(Pooling):
    def __init__(self, spec: Pooling2DSpec, faults: list[PoolingFault]) -> None:
        super().__init__(spec)
        self.faults = faults

    def winners(self, tied: Array) -> Array:
        shares = super().winners(tied)
        for fault in self.faults:
            shares = fault.winners(tied, shares)
        return shares

    def average_shares(self, real: Array) -> Array:
        shares = super().average_shares(real)
        for fault in self.faults:
            shares = fault.average_shares(real, shares)
        return shares

    def spread(self, dy: Array, shares: Array, window: Window, shape: Shape) -> Array:
        for fault in self.faults:
            dy, shares = fault.spread(dy, shares, window, shape)
        return super().spread(dy, shares, window, shape)
