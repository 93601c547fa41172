"""Losses: which one each output has, and whether it takes logits."""

from typing import Any, NamedTuple

from nntr.errors import InputError, require, unknown
from nntr.spec import losses
from recorder.framework import keras, tf
from recorder.translate.context import Context
from recorder.translate.plan import Value

_stock = keras.losses
# Name -> (Keras's class, the INI's loss on logits, the INI's loss on the output as it is)
_KINDS: dict[str, tuple[Any, type[losses.LossSpec] | None, type[losses.LossSpec]]] = {
    "mse": (_stock.MeanSquaredError, None, losses.MSESpec),
    "mae": (_stock.MeanAbsoluteError, None, losses.MAESpec),
    "binary_crossentropy": (
        _stock.BinaryCrossentropy,
        losses.CrossSigmoidSpec,
        losses.BinaryCrossentropySpec,
    ),
    "categorical_crossentropy": (
        _stock.CategoricalCrossentropy,
        losses.CrossSoftmaxSpec,
        losses.CategoricalCrossentropySpec,
    ),
    "sparse_categorical_crossentropy": (
        _stock.SparseCategoricalCrossentropy,
        losses.CrossSoftmaxSpec,
        losses.SparseCategoricalCrossentropySpec,
    ),
}
_PLAIN_OPTIONS = {"reduction": ("sum_over_batch_size", "mean", "auto"), "axis": (-1,)}


class Choice(NamedTuple):
    kind: str
    from_logits: bool = False

    @property
    def sparse(self) -> bool:
        return self.kind.startswith("sparse")

    @property
    def categorical(self) -> bool:
        return "categorical" in self.kind


_NAMES = {
    **{name: Choice(name) for name in _KINDS},
    **{kind.__name__.lower(): Choice(name) for name, (kind, _, _) in _KINDS.items()},
    "mean_squared_error": Choice("mse"),
    "mean_absolute_error": Choice("mae"),
    "bce": Choice("binary_crossentropy"),
    "cross_sigmoid": Choice("binary_crossentropy", True),
    "cross_softmax": Choice("categorical_crossentropy", True),
}


def choose(loss: Any) -> Choice:
    """From a name, one of Keras's loss functions or objects, or an object's serialized form."""
    name, options = loss, {}
    if isinstance(loss, dict) and isinstance(loss.get("config"), dict):
        name, options = loss.get("class_name"), loss["config"]
        stock = (loss.get("module") or "keras").partition(".")[0] in ("keras", "tf_keras")
        require(stock, f"the custom loss {name} is not implemented")
    elif isinstance(loss, dict):
        name = loss.get("config")
    elif not isinstance(loss, str):
        name = getattr(loss, "__name__", type(loss).__name__)
        stock = getattr(loss, "__module__", "").startswith("keras.")
        require(stock, f"the custom loss {name} is not implemented")
        options = loss.get_config() if isinstance(loss, _stock.Loss) else {}
    if str(name).lower() not in _NAMES:
        raise unknown("loss", str(name), _NAMES)
    for option, value in options.items():
        if option not in ("name", "dtype", "fn", "from_logits"):
            plain = (
                value in _PLAIN_OPTIONS[option]
                if option in _PLAIN_OPTIONS
                else value in (None, 0.0)
            )
            if not plain or (option == "ignore_class" and value is not None):
                raise InputError(f"{name}: {option}={value} is not implemented")
    choice = _NAMES[str(name).lower()]
    return choice._replace(from_logits=True) if options.get("from_logits") else choice


def per_output(setting: Any, names: list[str], what: str, default: Any = None) -> list[Any]:
    """One entry per output, from a single one, a list, or a dict by output name."""
    if isinstance(setting, dict) and "class_name" not in setting:
        for name in setting.keys() - set(names):
            raise unknown(f"output for a {what}", name, names)
        setting = [setting.get(name, default) for name in names]
    elif not isinstance(setting, list | tuple):
        setting = [default if setting is None else setting] * len(names)
    elif len(setting) == 1:
        setting = list(setting) * len(names)
    require(
        len(setting) == len(names), f"{len(names)} outputs cannot take {len(setting)} of {what}"
    )
    require(
        all(entry is not None for entry in setting),
        f"an output without a {what} is not implemented",
    )
    return list(setting)


def add_loss(c: Context, name: str, y: Value, choice: Choice, weight: float) -> Value:
    """Add the loss step, and return the value that it reads."""
    kind, on_logits, as_it_is = _KINDS[choice.kind]
    options: dict[str, Any] = {}
    section = as_it_is
    if on_logits:
        # Keras's cross-entropies reach behind a final sigmoid or softmax, whichever it is.
        folds = y.logits is not None and (choice.from_logits or not c.dialect.clips_probabilities)
        y = y.logits._replace(mask=y.mask) if y.logits and folds else y
        options["from_logits"] = folds or choice.from_logits
        section = on_logits if options["from_logits"] else as_it_is
    if choice.categorical or y.mask:
        y = c.plan.arranged(y)
    keys: dict[str, Any] = {"name": name, "loss_weight": float(weight), "mask_from": y.mask}
    require(weight >= 0, "a negative loss weight is not implemented")
    if section is losses.CrossSoftmaxSpec and y.stored_shape[1:3] != (1, 1):
        keys["mean_over_steps"] = True
    if y.mask and c.dialect.mean_over_padding:
        keys["mean_over_padding"] = True
    elif y.mask:  # the mean over the real steps, as Keras takes it from a mask on the output
        options["reduction"] = "mean_with_sample_weight"
    function = kind(**options)

    def run(tensors: list[Any], mask: Any) -> Any:
        prediction, label = tensors
        label = tf.argmax(label, axis=-1) if choice.sparse else label
        return weight * function(
            label, prediction, None if mask is None else tf.cast(mask, "float32")
        )

    c.plan.add(section(**keys), run, [y], [])
    return y
