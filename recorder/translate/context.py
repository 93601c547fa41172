"""What a layer's translation works with."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from nntr.errors import InputError, require
from nntr.spec.base import Shape
from recorder.calls import Call, FlatModel
from recorder.framework import keras
from recorder.plan import Plan, Value
from recorder.translate.options import Layer, copy


class Dialect(NamedTuple):
    """Where an older Keras gave the same model another meaning, and no layer can express it."""

    clips_probabilities: bool = False  # cross-entropy never sees the logits of a final activation
    intersects_masks: bool = False  # a merge keeps the steps that are real in all its inputs
    mean_over_padding: bool = False  # a masked loss is divided by all the steps
    dropout_hides_logits: bool = False  # even at rate 0


class Context:
    def __init__(self, flat: FlatModel, dialect: Dialect) -> None:
        self.flat, self.dialect, self.plan = flat, dialect, Plan()
        self.twins: dict[int, tuple[Layer, Layer]] = {}  # (the caller's layer, our copy)
        self.call: Call

    def twin(self, layer: Layer, shape: Any, **changes: Any) -> Layer:
        """Our built copy of the layer: one for all its calls."""
        if id(layer) not in self.twins:
            with keras_errors():
                twin = copy(layer, **changes)
                twin.build(shape)
            self.twins[id(layer)] = layer, twin
        return self.twins[id(layer)][1]

    def note_lost_mask(self, layer: Layer, x: Value) -> None:
        if x.mask and not layer.supports_masking:
            self.plan.note(
                "Masks pass through recurrent and TimeDistributed layers, "
                f"though Keras {keras.__version__} drops them there."
            )

    def output_shape(self, twin: Layer, shape: Any) -> Shape:
        with keras_errors():
            result = tuple(twin.compute_output_shape(shape))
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


Translate = Callable[[Context, Layer, list[Value]], list[Value]]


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
