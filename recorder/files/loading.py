"""A saved model as the keywords of `record()`, with the meaning that it was saved with."""

from math import prod
from typing import Any

from nntr.errors import InputError, require
from recorder.files.architecture import Part
from recorder.files.objects import Factory, class_name
from recorder.files.saved import Saved
from recorder.files.versions import DIALECT, modernize
from recorder.files.weights import load_weights
from recorder.translate.context import Dialect
from recorder.translate.losses import choose, per_output
from recorder.translate.optimizers import STARTS_AFRESH, translate_optimizer


def record_keywords(
    saved: Saved, loss: Any, optimizer: Any, drop_constraints: bool, data_shape: Any = None
) -> dict[str, Any]:
    """`loss` and `optimizer`, where given, replace the file's."""
    factory = Factory(saved.version)
    model = Part(saved.architecture, factory)
    require(model.parts, f"{class_name(saved.architecture)} is no Sequential or functional model")
    refused = [f"not implemented: {'; '.join(dict.fromkeys(factory.refused))}"] * bool(
        factory.refused
    )
    notes = factory.notes
    if constraints := ", ".join(sorted(factory.constraints)):
        notes.append(f"The constraints ({constraints}) are dropped, which changes the updates.")
        if not drop_constraints:
            refused.append(
                f"constraints ({constraints}) cannot be run from a file: "
                "drop them with --drop-constraints"
            )

    saved_loss = saved.training.get("loss")
    if loss and saved_loss:
        notes.append("The file's loss is replaced.")
    elif saved_loss and (unknown := _unknown_losses(saved_loss)):
        refused.append(
            f"the loss ({', '.join(unknown)}) cannot be run from a file: replace it with --loss"
        )
    saved_optimizer = saved.training.get("optimizer_config") or saved.training.get("optimizer")
    if optimizer and saved_optimizer:
        notes.append("The file's optimizer is replaced.")
    elif saved_optimizer:
        try:
            optimizer = factory.optimizer(saved_optimizer)
            translate_optimizer(optimizer)
            notes.append(STARTS_AFRESH)
        except InputError as error:
            refused.append(f"{error}: replace it with --optimizer")
    require(not refused, ". And ".join(refused))

    inputs, outputs = model.tensors(
        sum(prod(array.shape) for array in saved.arrays.values()), data_shape
    )
    load_weights(model, saved)
    loss = loss or saved_loss
    return {
        "inputs": _named(model.input_names, inputs),
        "outputs": _named(model.output_names, outputs),
        "optimizer": optimizer,
        "loss_fn_str": loss and per_output(loss, model.output_names, "loss"),
        "loss_weights": per_output(
            saved.training.get("loss_weights"), model.output_names, "loss weight", 1.0
        ),
        "dialect": Dialect(**modernize(DIALECT, {}, saved.version, notes)),
        "changes": notes,
    }


def _named(names: list[str], tensors: list[Any]) -> Any:
    """Names in order are a dict's keys, or layer names that a dict would order the same way."""
    return (
        dict(zip(names, tensors))
        if names == sorted(set(names)) and len(names) == len(tensors)
        else tensors
    )


def _unknown_losses(saved: Any) -> list[str]:
    if isinstance(saved, list) or (isinstance(saved, dict) and "class_name" not in saved):
        entries = saved.values() if isinstance(saved, dict) else saved
        return [name for entry in entries if entry for name in _unknown_losses(entry)]
    try:
        choose(saved)
    except InputError as error:
        return [saved if isinstance(saved, str) else str(error).partition("; the nearest")[0]]
    return []
