"""The JSON that describes a saved model: its spellings, and the keys that each piece may have.

A key is either read somewhere, or listed here as harmless. Any other is refused by name.
A layer's own options are in recorder.translate.allow_list.
"""

from collections.abc import Collection, Iterator
from typing import Any

Entry = dict[str, Any]  # of one object: its class, its `config`, and where it stands
MODELS = ("Sequential", "Functional", "Model")

_ENTRY_KEYS = {
    "class_name", "module", "config", "name", "inbound_nodes", "shared_object_id", "build_config",
    "keras_version",
    "compile_config",  # read for the whole model; Keras too ignores a nested model's
    "registered_name", "__passive_serialization__",  # help Keras to find the class
    "backend",  # the weights' own backend decides their layout
}  # fmt: skip
# Sizes are computed anew from the model's inputs, and checked against the arrays.
_BUILD_KEYS = {"input_shape", "shapes_dict"}
MODEL_KEYS = {
    "name", "trainable", "dtype", "layers", "input_layers", "output_layers", "build_input_shape",
}  # fmt: skip
INPUT_KEYS = {
    "name", "batch_shape", "dtype",
    "sparse", "ragged", "optional",  # a golden always feeds a whole, dense tensor
}  # fmt: skip
# Of a TimeDistributed that holds a model.
WRAPPER_KEYS = {"name", "trainable", "dtype", "layer", "batch_input_shape"}
TRAINING_KEYS = {
    "loss", "loss_weights", "optimizer", "optimizer_config",
    "metrics", "weighted_metrics",  # only reported
    "sample_weight_mode",  # a golden has no sample weights
    "run_eagerly", "steps_per_execution", "jit_compile",  # how the same steps are run
    "auto_scale_loss",  # for float16, which is refused
}  # fmt: skip


def class_name(entry: Entry) -> str:
    """Qualified unless the class is Keras's own, so that no custom class passes for a stock one."""
    return str(entry["class_name"]) if is_stock(entry) else qualified(entry, entry["class_name"])


def is_stock(entry: Entry) -> bool:
    """Old files name no module. Newer ones write null for the user's own script."""
    package, _, inner = str(entry.get("module", "keras")).partition(".")
    return package in ("keras", "tf_keras") and "ops" not in inner.split(".")


def qualified(entry: Entry, name: str) -> str:
    return f"{entry.get('module') or '__main__'}.{name}"


def plain(value: Any) -> Any:
    """JSON's spelling of a tuple or a shape, undone."""
    if isinstance(value, dict) and value.get("class_name") in ("__tuple__", "TensorShape"):
        return plain(value["items"] if "items" in value else value["config"]["value"])
    return [plain(item) for item in value] if isinstance(value, list) else value


def label(value: Any) -> str:
    """A saved value, short enough for a message."""
    if isinstance(value, dict) and "class_name" in value:
        name = value.get("config") if value["class_name"] == "function" else value["class_name"]
        value = name if is_stock(value) else qualified(value, str(name))
    return " ".join(str(value).split())[:60]


def unknown_keys(saved: dict[str, Any], known: Collection[str]) -> Iterator[str]:
    return (f"{label(key)}={label(value)}" for key, value in saved.items() if key not in known)


def unknown_entry_keys(entry: Entry) -> Iterator[str]:
    yield from unknown_keys(entry, _ENTRY_KEYS)
    yield from unknown_keys(entry.get("build_config") or {}, _BUILD_KEYS)


def dtype_name(saved: Any) -> str:
    """The name of a saved dtype or dtype policy, such as mixed_float16 or int8_from_float32."""
    if not isinstance(saved, dict):
        return str(saved or "float32")
    config = saved["config"]
    if config.get("mode"):
        return f"{config['mode']}_from_{config.get('source_name')}"
    if class_name(saved) not in ("DTypePolicy", "FloatDTypePolicy", "Policy"):
        return label(saved)
    return " with ".join([str(config["name"]), *unknown_keys(config, ["name"])])
