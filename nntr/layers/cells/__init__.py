"""The mathematics of the RNN, LSTM and GRU steps, each written once. See docs/layers.md."""

from typing import Any

from nntr.layers.cells.base import Cell
from nntr.layers.cells.gru import GRU
from nntr.layers.cells.lstm import LSTM
from nntr.layers.cells.rnn import RNN

__all__ = ["CELLS", "GRU", "LSTM", "RNN"]

CELLS: dict[str, type[Cell[Any]]] = {"rnn": RNN, "lstm": LSTM, "gru": GRU}
