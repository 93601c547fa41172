"""h' = A(x W + h R + b)"""

from typing import NamedTuple

import numpy as np

from nntr.layers.cells.base import Cell, Path
from nntr.layers.scan import State
from nntr.trace.base import Array


class RNNLocal(NamedTuple):
    hidden: Array  # ∂h'/∂a


class RNN(Cell[RNNLocal]):
    local_type = RNNLocal

    def step(self, t: int) -> None:
        self.A.apply(self._preactivate(t)[0], out=self.new[0][t])

    def paths(self, span: slice) -> dict[str, Path]:
        return {"hidden": Path(slope=(self.A, self.preactivations[span, 0], self.new[0][span]))}

    def step_back(self, t: int, d_new: State, local: RNNLocal) -> State:
        da = np.multiply(d_new[0], local.hidden, out=self.da.flat[t])
        return [np.dot(da, self._RT, out=self._dh)]
