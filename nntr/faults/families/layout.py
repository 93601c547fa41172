"""The right numbers, read from the wrong places."""

from collections.abc import Callable
from functools import partial
from itertools import permutations

import numpy as np

from nntr.faults.base import Site, Tampering, Variant, Variants, groups
from nntr.layers.base import Derivatives, Weights
from nntr.spec.basic import ConcatSpec, FlattenSpec
from nntr.spec.spatial import ConvolutionSpec
from nntr.trace.base import Array

Move = Callable[[Array], Array]  # reorders an array's values and keeps its shape


def moved_back(move: Move, values: Array) -> Array:
    """The inverse of `move`, which is also what it does to a derivative."""
    restored = np.empty(values.size, values.dtype)
    restored[move(np.arange(values.size).reshape(values.shape))] = values
    return restored.reshape(values.shape)


class Misplaced(Tampering):
    """Applies `move` to the weights in `names`, and to x or y if they are named too."""

    move: Move
    names: list[str]

    def weights(self, weights: Weights) -> Weights:
        return {n: self.move(w) if n in self.names else w for n, w in weights.items()}

    def inputs(self, inputs: list[Array]) -> list[Array]:
        return [self.move(inputs[0]), *inputs[1:]] if "x" in self.names else inputs

    def outputs(self, outputs: list[Array]) -> list[Array]:
        return [self.move(outputs[0]), *outputs[1:]] if "y" in self.names else outputs

    def dys(self, dys: list[Array]) -> list[Array]:
        return [moved_back(self.move, dys[0]), *dys[1:]] if "y" in self.names else dys

    def derivatives(self, dxs: list[Array], gradients: Weights) -> Derivatives:
        if "x" in self.names:
            dxs = [moved_back(self.move, dxs[0]), *dxs[1:]]
        return dxs, {
            n: moved_back(self.move, g) if n in self.names else g for n, g in gradients.items()
        }


def reorder_gates(order: tuple[int, ...], weight: Array) -> Array:
    return weight.reshape(-1, len(order), weight.shape[-1] // len(order))[:, order].reshape(
        weight.shape
    )


def gate_orders(site: Site) -> dict[str, Move]:
    """Every other order of the gates, by the order that the code takes the stored blocks for."""
    gates = site.spec.gates()
    return {
        ", ".join(gates[n] for n in order): partial(reorder_gates, tuple(np.argsort(order)))
        for order in list(permutations(range(len(gates))))[1:]
    }


def _whole_orders(site: Site, gates: int) -> list[Variant]:
    orders = gate_orders(site) if len(site.spec.gates()) == gates else {}
    return [
        Variant(f"read as {order}", move=move, names=list(site.parameters))
        for order, move in orders.items()
    ]


_RESET_FIRST = "read as reset, update, candidate"


class GRUGateOrderRZ(Misplaced, id="gru-gate-order-rz"):
    """The update and reset gates are exchanged, as when PyTorch's order meets Keras's weights.

    Fix: Read the column blocks of every weight as update, reset, candidate.
    Needs: any GRU.
    """

    @classmethod
    def variants(cls, site: Site) -> Variants:
        return [variant for variant in _whole_orders(site, 3) if variant.detail == _RESET_FIRST]


class GRUGateOrder(Misplaced, id="gru-gate-order"):
    """The GRU's candidate block is taken for a gate.

    Fix: Read the column blocks of every weight as update, reset, candidate.
    Needs: any GRU.
    """

    @classmethod
    def variants(cls, site: Site) -> Variants:
        return [variant for variant in _whole_orders(site, 3) if variant.detail != _RESET_FIRST]


class LSTMGateOrder(Misplaced, id="lstm-gate-order"):
    """The LSTM's gates are read in another order.

    Fix: Read the column blocks of every weight as input, forget, candidate, output.
    Needs: any LSTM.
    """

    @classmethod
    def variants(cls, site: Site) -> Variants:
        return _whole_orders(site, 4)


class GateOrderPartial(Misplaced, id="gate-order-partial"):
    """Some weights have their gates in another order than the rest.

    Fix: Give the kernel, the recurrent kernel and the biases the same gate order.
    Needs: a GRU or LSTM with two steps and random biases.
    """

    broad = True

    @classmethod
    def variants(cls, site: Site) -> Variants:
        orders = gate_orders(site)
        for label, names in groups(site.parameters).items():
            if len(names) < len(site.parameters):
                for order, move in orders.items():
                    yield Variant(f"{label} read as {order}", move=move, names=names)


def _runs(cuts: list[int], weight: Array) -> Array:
    """Take each range of columns from one contiguous run of the buffer."""
    runs = np.split(weight.ravel(), [cut * len(weight) for cut in cuts])
    return np.hstack([run.reshape(len(weight), -1) for run in runs])


def _recurrent_kernels(site: Site) -> list[str]:
    return [n for n, shape in site.parameters.items() if n.endswith("weight_hh") and shape[0] > 1]


def matrices(site: Site) -> list[str]:
    return [n for n, shape in site.parameters.items() if len(shape) == 2 and min(shape) > 1]


class GRUBlocksContiguous(Misplaced, id="gru-hh-blocks-contiguous"):
    """The gates' and the candidate's parts of weight_hh are cut from the flat buffer.

    Fix: Slice weight_hh by columns, with a row stride of 3 x units.
    Needs: a GRU with two units and two steps.
    """

    @classmethod
    def variants(cls, site: Site) -> Variants:
        if len(site.spec.gates()) == 3 and (names := _recurrent_kernels(site)):
            yield Variant(move=partial(_runs, [2 * site.spec.unit]), names=names)


class GateBlocksContiguous(Misplaced, id="gate-blocks-contiguous"):
    """Each gate's matrix is taken as one contiguous run, though it is a block of columns.

    Fix: Slice by columns, with a row stride of gates x units.
    Needs: a GRU or LSTM with two inputs or two units.
    """

    @classmethod
    def variants(cls, site: Site) -> Variants:
        if (gates := len(site.spec.gates())) > 1:
            move = partial(_runs, [n * site.spec.unit for n in range(1, gates)])
            for label, names in groups(matrices(site)).items():
                yield Variant(label, move=move, names=names)


def transpose_blocks(which: list[int], weight: Array) -> Array:
    blocks = np.split(weight, weight.shape[1] // len(weight), axis=1)
    return np.hstack([block.T if n in which else block for n, block in enumerate(blocks)])


def block_transpositions(site: Site) -> dict[str, Move]:
    gates = site.spec.gates()
    chosen = {"every gate": list(range(len(gates)))}
    if len(gates) > 1:
        chosen |= {f"the {gate} block": [n] for n, gate in enumerate(gates)}
    return {label: partial(transpose_blocks, which) for label, which in chosen.items()}


class RecurrentBlocksTransposed(Misplaced, id="recurrent-blocks-transposed"):
    """A gate's square block of weight_hh is transposed.

    Fix: Compute h R, with the previous state's units along the rows of R.
    Needs: two units and two steps.
    """

    @classmethod
    def variants(cls, site: Site) -> Variants:
        if names := _recurrent_kernels(site):
            for label, move in block_transpositions(site).items():
                yield Variant(label, move=move, names=names)


TRANSPOSITIONS: dict[str, Move] = {
    "its transpose's memory in its shape": lambda w: w.swapaxes(-1, -2).reshape(w.shape),
    "column by column": lambda w: w.reshape(*w.shape[:-2], -1, w.shape[-2]).swapaxes(-1, -2),
}


class KernelReshaped(Misplaced, id="kernel-reshaped-not-transposed"):
    """A matrix is reshaped where it should be transposed, or read in column-major order.

    Fix: Weights are row-major (inputs, outputs); transpose them if your code wants the reverse.
    Needs: two inputs and two outputs.
    """

    @classmethod
    def variants(cls, site: Site) -> Variants:
        for label, names in groups(matrices(site)).items():
            for how, move in TRANSPOSITIONS.items():
                yield Variant(f"{label} read as {how}", move=move, names=names)


def _time_major(x: Array) -> Array:
    return x.reshape(x.shape[2], 1, len(x), -1).swapaxes(0, 2)


class BatchTimeReshaped(Misplaced, id="batch-time-reshaped"):
    """A (batch, time) buffer is read or written as (time, batch).

    Fix: Index sequences as [batch][time][feature], or transpose them first.
    Needs: a batch of two and two steps.
    """

    @classmethod
    def variants(cls, site: Site) -> Variants:
        if site.steps > 1 and site.x[0] > 1:
            yield Variant("the input", move=_time_major, names=["x"])
            if site.spec.return_sequences:
                yield Variant("the output", move=partial(moved_back, _time_major), names=["y"])
                yield Variant("both", move=_time_major, names=["x"], and_back=True)

    and_back = False

    def outputs(self, outputs: list[Array]) -> list[Array]:
        if self.and_back:
            return [moved_back(self.move, outputs[0]), *outputs[1:]]
        return super().outputs(outputs)

    def dys(self, dys: list[Array]) -> list[Array]:
        return [self.move(dys[0]), *dys[1:]] if self.and_back else super().dys(dys)


class TensorTransposed(Misplaced, id="tensor-transposed"):
    """The last two axes of the input or the output are exchanged in memory.

    Fix: Keep the feature axis fastest: [batch][time][feature].
    Needs: two steps and two features.
    """

    @classmethod
    def variants(cls, site: Site) -> Variants:
        for label, name, shape in (("input", "x", site.x), ("output", "y", site.y)):
            if site.parameters and min(shape[2:]) > 1:
                for how, move in TRANSPOSITIONS.items():
                    yield Variant(f"the {label} as {how}", move=move, names=[name])


class FilterLayout(Misplaced, id="filter-layout"):
    """The convolution's filter is flipped, or still in Keras's axis order.

    Fix: Cross-correlate with a filter of shape (filters, channels, height, width).
    Needs: a filter wider than one cell.
    """

    @classmethod
    def variants(cls, site: Site) -> Variants:
        def keras_order(w: Array) -> Array:
            return w.reshape(*w.shape[2:], w.shape[1], -1).transpose(3, 2, 0, 1)

        if isinstance(site.spec, ConvolutionSpec):
            yield Variant("flipped", move=lambda w: w[:, :, ::-1, ::-1], names=["filter"])
            yield Variant("read as (h, w, channels, filters)", move=keras_order, names=["filter"])


class EmbeddingOffByOne(Misplaced, id="embedding-index-off-by-one"):
    """Each token gets the table's row next to its own.

    Fix: Token ids count from 0, and with mask_zero the padding has row 0 too.
    Needs: an embedding.
    """

    @classmethod
    def variants(cls, site: Site) -> Variants:
        for shift in (1, -1) if "table" in site.parameters else ():
            move = partial(np.roll, shift=-shift, axis=0)
            yield Variant(f"row id {shift:+d}", move=move, names=["table"])


class FlattenChannelsLast(Misplaced, id="flatten-channels-last"):
    """Flatten puts the channel fastest, as Keras does.

    Fix: Flatten (C, H, W) with the channel slowest.
    Needs: flatten on two channels and two cells.
    """

    @classmethod
    def variants(cls, site: Site) -> Variants:
        if isinstance(site.spec, FlattenSpec) and 1 < site.x[1] < site.y[3]:
            yield Variant(move=lambda x: x.transpose(0, 2, 3, 1).reshape(x.shape), names=["x"])


class Exchanged(Tampering):
    partners: dict[str, str]

    def weights(self, weights: Weights) -> Weights:
        swaps = self.partners | {b: a for a, b in self.partners.items()}
        return {name: weights[swaps.get(name, name)] for name in weights}

    def derivatives(self, dxs: list[Array], gradients: Weights) -> Derivatives:
        return dxs, self.weights(gradients)


class WeightsExchanged(Exchanged, id="weights-exchanged"):
    """Two weights of the same shape have changed places.

    Fix: Load the weights in the order that `nntr inspect` lists.
    Needs: a GRU that resets after, a bidirectional layer or a normalization, with random weights.
    """

    @classmethod
    def variants(cls, site: Site) -> Variants:
        names = site.parameters
        if "bias_hh" in names and len(site.spec.gates()) == 3 and site.spec.reset_after:
            pairs = {name: name[:-2] + "hh" for name in names if name.endswith("bias_ih")}
            yield Variant("bias_ih and bias_hh", partners=pairs)
        if pairs := {name: f"reverse_{name}" for name in names if f"reverse_{name}" in names}:
            yield Variant("the two directions", partners=pairs)
        if "gamma" in names:
            yield Variant("gamma and beta", partners={"gamma": "beta"})


class InputsReversed(Tampering, id="concat-order"):
    """The inputs are joined in the reverse order.

    Fix: Join them in the order of input_layers.
    Needs: a concat layer.
    """

    @classmethod
    def variants(cls, site: Site) -> Variants:
        if isinstance(site.spec, ConcatSpec) and len(site.node.inputs) > 1:
            yield Variant()

    def inputs(self, inputs: list[Array]) -> list[Array]:
        return inputs[::-1]

    def derivatives(self, dxs: list[Array], gradients: Weights) -> Derivatives:
        return dxs[::-1], gradients
