"""Read nntrainer's INI dialect, in every spelling that people save it in."""

import configparser
import re
from functools import cache
from itertools import takewhile
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

import msgspec
from msgspec.structs import FieldInfo

from nntr import limits
from nntr.errors import InputError, located, require, unknown
from nntr.spec.base import LayerSpec, Section
from nntr.spec.model import Model, OptimizerSpec, Settings
from nntr.spec.recurrent import TimestepGRUCellSpec
from nntr.spec.registry import LAYER_SPECS, OPTIMIZER_SPECS

Keys = dict[str, str]
S = TypeVar("S", bound=Section)

DATA_SECTIONS = ("dataset", "train_set", "valid_set", "test_set")
RESERVED = ("model", "optimizer", "learningratescheduler", *DATA_SECTIONS)
# These choose first weights, run length or memory use. A replay takes all that from its trace.
_NO_EFFECT = re.compile(r"\w+_initializer|epochs|save_path|save_best_path|memory_\w+")
_COMMENT = re.compile(r"[#;].*")


def read_ini(path: Path) -> Model:
    with located(path, UnicodeError):
        limits.within(limits.TEXT_BYTES, path.stat().st_size, "bytes")
        return parse_ini(path.read_text(encoding="utf-8-sig"))


def parse_ini(text: str) -> Model:
    lines = [line.strip() for line in text.split("\n")]
    sections = _sections(lines)
    special = {name.lower(): keys for name, keys in sections.items() if name.lower() in RESERVED}
    require("model" in special, "there is no [model] section")
    optimizer = _optimizer(special)
    with located("[model]"):
        special["model"].pop("type", None)
        settings = _build(Settings, special["model"])
    layers = [_layer(name, keys) for name, keys in sections.items() if name.lower() not in RESERVED]
    require(layers, "there is no layer section")
    opening = takewhile(lambda line: line.startswith(("#", ";")), lines)
    return Model(settings, optimizer, tuple(layers), tuple(line[1:].strip() for line in opening))


def _sections(lines: list[str]) -> dict[str, Keys]:
    bare = [_COMMENT.sub("", line).rstrip() for line in lines]
    for at in reversed(range(len(bare) - 1)):
        if bare[at].endswith("\\"):
            limits.within(1 << 18, len(bare[at + 1]), "characters in a continued line")
            bare[at], bare[at + 1] = bare[at][:-1] + bare[at + 1], ""
    headers = [line[1:].partition("]")[0].strip().lower() for line in bare if line.startswith("[")]
    limits.within(limits.LAYERS, len(headers), "sections")
    seen: set[str] = set()
    for header in headers:
        require(header not in seen, f"section [{header}] appears twice")
        seen.add(header)

    # Not strict: as in nntrainer, the last of a repeated key wins.
    parser = configparser.RawConfigParser(strict=False, default_section="\n", allow_no_value=True)
    try:
        parser.read_file(" ".join(line.split()) for line in bare)
    except configparser.MissingSectionHeaderError as error:
        raise InputError(f"line {error.lineno} comes before the first [section]") from error
    except configparser.ParsingError as error:
        raise InputError(f"line {error.errors[0][0]} is not 'key = value'") from error
    return {
        name.strip(): {key: (value or "").strip("\"' ") for key, value in parser.items(name)}
        for name in parser.sections()
    }


def _optimizer(special: dict[str, Keys]) -> OptimizerSpec:
    model, keys = special["model"], special.get("optimizer", {})
    old_form = {
        key: model.pop(key)
        for key in list(model)
        if key == "optimizer" or any(key in keys_of(kind) for kind in OPTIMIZER_SPECS.values())
    }
    require(not (old_form and keys), "the optimizer is set both in [model] and in [optimizer]")
    keys = keys or {"type" if key == "optimizer" else key: text for key, text in old_form.items()}
    with located("[LearningRateScheduler]"):
        schedule = special.get("learningratescheduler", {})
        form = schedule.pop("type", "constant").lower()
        require(form in ("constant", "exponential"), f"type = {form} is not implemented")
        require(not schedule.keys() & keys.keys(), "repeats a key of the optimizer")
    with located("[optimizer]"):
        name = keys.pop("type", "adam").lower()
        if name not in OPTIMIZER_SPECS:
            raise unknown("optimizer", name, OPTIMIZER_SPECS)
        return _build(OPTIMIZER_SPECS[name], keys | schedule)


def _layer(name: str, keys: Keys) -> LayerSpec:
    with located(f"[{name}]"):
        require(re.fullmatch(r"\w[\w./ -]*", name), "a name takes letters, digits and - _ . /")
        require("type" in keys, "type is missing")
        type_name = keys.pop("type").lower()
        if type_name not in LAYER_SPECS:
            raise unknown("layer type", type_name, LAYER_SPECS)
        kind = LAYER_SPECS[type_name]
        if (
            type_name == "grucell"
            and "timestep" in keys
            and "," not in keys.get("input_layers", "")
        ):
            kind = TimestepGRUCellSpec
            # In this form, `none` asks for the default activation.
            keys = {k: v for k, v in keys.items() if "_activation" not in k or v.lower() != "none"}
        return _build(kind, keys, name=name)


@cache
def keys_of(kind: type[Section]) -> dict[str, FieldInfo]:
    fields = msgspec.structs.fields(kind)
    return {field.name: field for field in fields if field.name not in ("name", *kind.lacks)}


def _build(kind: type[S], keys: Keys, **values: Any) -> S:
    fields = keys_of(kind)
    for key, text in keys.items():
        if _NO_EFFECT.fullmatch(key):
            continue
        if key not in fields:
            raise unknown("key", key, fields)
        require(text, f"{key} has no value")
        with located(f"{key} = {text[:60]}", ValueError, msgspec.ValidationError):
            values[key] = msgspec.convert(_parse(text.lower(), fields[key].type), fields[key].type)
    for key, field in fields.items():
        require(key in values or not field.required, f"{key} is missing")
    return kind(**values)


def _parse(text: str, kind: Any) -> Any:
    origin = get_origin(kind)
    if origin in (Annotated, Union, UnionType):
        return _parse(text, get_args(kind)[0])
    if origin is tuple:
        return [_parse(part.strip("\"' "), get_args(kind)[0]) for part in re.split("[,:]", text)]
    if origin is Literal:
        require(text in get_args(kind), f"must be one of {', '.join(get_args(kind))}")
        return text
    if kind is bool:
        require(text in configparser.RawConfigParser.BOOLEAN_STATES, "must be true or false")
        return configparser.RawConfigParser.BOOLEAN_STATES[text]
    try:
        return kind(text)
    except ValueError as error:
        raise InputError(f"must be a {'whole ' * (kind is int)}number") from error
