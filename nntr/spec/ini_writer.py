"""Write a model in the one spelling that nntrainer's own loader accepts."""

import numpy as np

from nntr.spec.base import Section
from nntr.spec.ini_reader import keys_of
from nntr.spec.merging import MultiplySpec
from nntr.spec.model import Model
from nntr.spec.recurrent import SequenceSpec
from nntr.spec.registry import EXTENSION_KEYS, EXTENSION_KEYS_OF, EXTENSION_VALUES


def format_ini(model: Model) -> str:
    sections: dict[str, Section] = {"model": model.settings}
    if model.settings.trace == "training":
        sections["optimizer"] = model.optimizer
    sections |= {layer.name: layer for layer in model.layers}
    comments = list(model.comments)
    if used := extensions(model):
        comments.append(f"Extensions, which nntrainer cannot load: {', '.join(used)}")
    blocks = ["".join(f"# {' '.join(comment.split())}\n" for comment in comments)]
    for name, section in sections.items():
        blocks.append(f"[{name}]\n" + "".join(f"{k} = {v}\n" for k, v in _keys(section).items()))
    return "\n".join(filter(None, blocks))


def extensions(model: Model) -> list[str]:
    """What the model needs that nntrainer lacks."""
    used = set()
    for section in (model.settings, model.optimizer, *model.layers):
        keys = _keys(section)
        used |= keys.keys() & (EXTENSION_KEYS | EXTENSION_KEYS_OF.get(section.type, set()))
        used |= EXTENSION_VALUES & {v for k, v in keys.items() if k == "type" or "activation" in k}
        if isinstance(section, SequenceSpec) and len(section.input_layers) > 1:
            used.add("initial state")
        if isinstance(section, MultiplySpec) and len(section.input_layers) != 2:
            used.add("multiply of other than two inputs")
    return sorted(used)


def _keys(section: Section) -> dict[str, str]:
    return {"type": section.type} | {
        key: _text(key, getattr(section, key))
        for key, field in keys_of(type(section)).items()
        if key in section.spelled or getattr(section, key) != field.default
    }


def _text(key: str, value: object) -> str:
    if isinstance(value, tuple):
        return (":" if key.endswith("_shape") else ",").join(map(str, value))
    if isinstance(value, float) and float(np.float32(value)) == value:
        return str(np.float32(value))  # 0.1, not 0.10000000149011612
    return str(value).lower() if isinstance(value, bool) else str(value)
