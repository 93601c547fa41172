"""Which layers of a saved model train, where a model's flag and its layers' flags disagree."""

from nntr.errors import require
from recorder.files.architecture import Part
from recorder.files.saved import Version
from recorder.framework import keras


def apply_model_flags(model: Part, version: Version, notes: list[str]) -> None:
    """As after Keras's own reload: a layer's flag decides, unless Keras 3 froze the whole model."""
    if version.major > 2 and not model.trainable:
        for leaf in model.leaves():
            require(
                not (leaf.trainable and isinstance(leaf, keras.layers.BatchNormalization)),
                f"{leaf.name}: a trainable one in a frozen model is not implemented",
            )
            leaf.trainable = False
    for part in model.models() if version.major == 2 else ():
        unfrozen = [leaf.name for leaf in part.leaves() if leaf.trainable_weights]
        if unfrozen and not part.trainable:
            notes.append(
                f"{part.name} is frozen, but not its layers {', '.join(unfrozen)}. They train, as "
                "they do once Keras 2 has loaded the file; before it was saved, they did not."
            )
