"""A saved model as the keywords of `record()`, with the meaning that it was saved with."""

from math import prod
from typing import Any

from nntr.errors import InputError, require
from recorder.files.architecture import Part, entry_name
from recorder.files.assembly import Assembly
from recorder.files.description import MODELS, TRAINING_KEYS, class_name, plain, unknown_keys
from recorder.files.freezing import apply_model_flags
from recorder.files.objects import Factory
from recorder.files.saved import Saved
from recorder.files.training import make_optimizer, unknown_losses
from recorder.files.versions import DIALECT, modernize
from recorder.files.weights import load_weights
from recorder.translate.context import Dialect
from recorder.translate.losses import per_output
from recorder.translate.optimizers import STARTS_AFRESH, translate_optimizer


def record_keywords(
    saved: Saved, loss: Any, optimizer: Any, drop_constraints: bool, data_shape: Any = None
) -> dict[str, Any]:
    """`loss` and `optimizer`, where given, replace the file's."""
    factory, kind = Factory(saved.version), class_name(saved.architecture)
    require(kind in MODELS, f"{kind} is no Sequential or functional model")
    model = Part(entry_name(saved.architecture) or kind, saved.architecture, factory)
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

    stored_values = sum(prod(array.shape) for array in saved.arrays.values())
    built = Assembly(model, stored_values, data_shape)
    load_weights(model, saved, notes)
    apply_model_flags(model, saved.version, notes)
    loss, loss_weights = loss or saved_loss, plain(saved.training.get("loss_weights"))
    return {
        "inputs": _named(built.input_names, built.inputs),
        "outputs": _named(built.output_names, built.outputs),
        "optimizer": optimizer,
        "loss_fn_str": loss and per_output(loss, built.output_names, "loss"),
        "loss_weights": per_output(loss_weights, built.output_names, "loss weight", 1.0),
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
