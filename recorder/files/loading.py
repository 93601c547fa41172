"""A saved model as the keywords of `record()`, with the meaning that it was saved with."""

from math import prod
from typing import Any

from nntr.errors import InputError, require
from recorder.files.allocation import weights_limited_to
from recorder.files.architecture import Part, entry_name
from recorder.files.assembly import Assembly
from recorder.files.description import MODELS, TRAINING_KEYS, class_name, plain, unknown_keys
from recorder.files.freezing import apply_model_flags
from recorder.files.masking import MaskRules, require_no_ended_mask
from recorder.files.naming import name_apart
from recorder.files.objects import Factory
from recorder.files.saved import Saved
from recorder.files.training import make_optimizer, unknown_losses
from recorder.files.versions import DIALECT, modernize
from recorder.files.weights import load_weights, note_copies
from recorder.translate.context import Dialect
from recorder.translate.losses import per_output
from recorder.translate.optimizers import STARTS_AFRESH, translate_optimizer

_FROM_CODE = (
    "A file never runs code or opens another file: build or load the model in a function of your "
    "own, and give FILE.py:function"
)


def record_keywords(
    saved: Saved,
    loss: Any,
    optimizer: Any,
    drop_constraints: bool,
    data_shape: Any = None,
    train: bool = True,
) -> dict[str, Any]:
    """`loss` and `optimizer`, where given, replace the file's.

    Without `train`, nothing that concerns training is read, and the result has only `inputs`,
    `outputs`, `dialect` and `changes`. Keras can then run the model from `inputs` to `outputs`.
    """
    factory, kind = Factory(saved.version, train), class_name(saved.architecture)
    require(kind in MODELS, f"{kind} is no Sequential or functional model")
    model = Part(entry_name(saved.architecture) or kind, saved.architecture, factory)
    notes = factory.notes
    if train:
        loss, optimizer = _loss_and_optimizer(saved, factory, loss, optimizer, drop_constraints)
    else:
        causes = "; ".join(dict.fromkeys(factory.refused))
        require(not causes, f"not implemented: {causes}. {_FROM_CODE}")

    dialect = Dialect(**modernize(DIALECT, {}, saved.version, notes, train))
    inference = None if train else MaskRules(dialect, keras_2=saved.version.major == 2)
    with weights_limited_to(sum(prod(array.shape) for array in saved.arrays.values())):
        built = Assembly(model, data_shape, inference, notes)
    if saved.version.major == 2:
        require_no_ended_mask(built.outputs)
    load_weights(model, saved, notes)
    keywords = {
        "inputs": _named(built.input_names, built.inputs),
        "outputs": _named(built.output_names, built.outputs),
        "dialect": dialect,
        "changes": notes,
    }
    if not train:
        for leaf in model.leaves():
            leaf.trainable = True  # the flags were needed only for the order of the arrays
        name_apart(built.outputs)
        return keywords
    note_copies(model, notes)
    apply_model_flags(model, saved.version, notes)
    loss_weights = plain(saved.training.get("loss_weights"))
    return keywords | {
        "optimizer": optimizer,
        "loss_fn_str": loss and per_output(loss, built.output_names, "loss"),
        "loss_weights": per_output(loss_weights, built.output_names, "loss weight", 1.0),
    }


def _loss_and_optimizer(
    saved: Saved, factory: Factory, loss: Any, optimizer: Any, drop_constraints: bool
) -> tuple[Any, Any]:
    """Raises InputError with all that stands in the way of training, the layers included."""
    factory.refuse("compile", unknown_keys(saved.training, TRAINING_KEYS))
    causes = "; ".join(dict.fromkeys(factory.refused))
    refused = [f"not implemented: {causes}"] if causes else []
    notes = factory.notes
    if constraints := ", ".join(sorted(factory.constraints)):
        notes.append(f"The constraints ({constraints}) are dropped, which changes the updates.")
        if not drop_constraints:
            refused.append(
                f"constraints ({constraints}) cannot be run from a file: "
                "drop them with --drop-constraints"
            )

    saved_loss = plain(saved.training.get("loss"))
    if loss and saved_loss:
        notes.append("The file's loss is replaced.")
    elif saved_loss and (unknown := list(unknown_losses(saved_loss))):
        refused.append(
            f"the loss ({', '.join(unknown)}) cannot be run from a file: replace it with --loss"
        )
    saved_optimizer = saved.training.get("optimizer_config") or saved.training.get("optimizer")
    if optimizer and saved_optimizer:
        notes.append("The file's optimizer is replaced.")
    elif saved_optimizer:
        try:
            optimizer = make_optimizer(saved_optimizer, factory)
            translate_optimizer(optimizer)
            notes.append(STARTS_AFRESH)
        except InputError as error:
            refused.append(f"{error}: replace it with --optimizer")
    require(not refused, ". And ".join(refused))
    return loss or saved_loss, optimizer


def _named(names: list[str], tensors: list[Any]) -> Any:
    """Names in order are a dict's keys, or layer names that a dict would order the same way."""
    return (
        dict(zip(names, tensors))
        if names == sorted(set(names)) and len(names) == len(tensors)
        else tensors
    )
