"""What a layer's translation works with."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

from nntr.errors import InputError, require
from nntr.spec.base import Shape
from recorder.calls import Call, FlatModel
from recorder.framework import KerasLayer, keras
from recorder.masks import Padding
from recorder.translate.options import replicate
from recorder.translate.plan import Plan, Value


class Dialect(NamedTuple):
    """Where the Keras that saved a model gave it a meaning that no layer can express."""

    clips_probabilities: bool = False  # cross-entropy never sees the logits of a final activation
    intersects_masks: bool = False  # a merge keeps the steps that are real in all its inputs
    mean_over_padding: bool = False  # a masked loss is divided by all the steps
    dropout_hides_logits: bool = False  # even at rate 0
    merges_drop_masks: bool = False
    loops_drop_masks: bool = False  # recurrent and TimeDistributed layers hand no mask on
    states_hide_masks: bool = False  # a layer with an initial state ignores its input's mask
    given_masks_stay_local: bool = False  # a layer hands on its input's mask, not its argument
    # What frozen batch normalization trains on: "updated" is the batch's, and moves the others.
    frozen_statistics: Literal["moving", "batch", "updated", "unknown"] = "moving"


class Context:
    def __init__(
        self, flat: FlatModel, dialect: Dialect, training: bool, distrusts_masks: bool
    ) -> None:
        self.training = training
        self.distrusts_masks = distrusts_masks  # does no opaque layer simply hand its mask on?
        self.opaque_tensors: dict[str, list[int]] = {}  # the outputs of each opaque step
        self.flat, self.dialect, self.plan = flat, dialect, Plan()
        self.replicas: dict[int, tuple[KerasLayer, KerasLayer]] = {}  # (the caller's, ours)
        self.mask_makers: dict[str, Padding] = {}  # the steps so far that make a mask
        self.call: Call

    def replica(self, layer: KerasLayer, shape: Any, **changes: Any) -> KerasLayer:
        """Our built copy of the layer: one for all its calls."""
        if id(layer) not in self.replicas:
            with keras_errors():
                replica = replicate(layer, **changes)
                replica.build(shape)
            self.replicas[id(layer)] = layer, replica
        return self.replicas[id(layer)][1]

    def output_shape(self, replica: KerasLayer, shape: Any) -> Shape:
        with keras_errors():
            result = tuple(replica.compute_output_shape(shape))
        require(min(result) > 0, f"its input {shape} is too short; use more time steps")
        return result


@contextmanager
def keras_errors() -> Iterator[None]:
    """Keras's complaint about an option or a shape, as one line."""
    try:
        yield
    except InputError:
        raise
    except (ValueError, TypeError) as error:
        text = re.sub(r"\x1b\[\d+m", "", " ".join(str(error).split()))
        raise InputError(f"Keras refuses it: {text[:300]}") from error


Translate = Callable[[Context, KerasLayer, list[Value]], list[Value]]


class Translation(NamedTuple):
    function: Translate
    options: tuple[str, ...]  # the Keras options that it translates


TRANSLATIONS: dict[type, Translation] = {}


def translates(*classes: type | str, options: str = "") -> Callable[[Translate], Translate]:
    """Register a translation for exactly these classes: a subclass may compute anything."""

    def register(function: Translate) -> Translate:
        for kind in classes:
            found = getattr(keras.layers, kind) if isinstance(kind, str) else kind
            TRANSLATIONS[found] = Translation(function, tuple(options.split()))
        return function

    return register
