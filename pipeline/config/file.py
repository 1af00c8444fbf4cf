"""Reads a YAML config, applies KEY=VALUE overrides, and words the errors."""

from collections.abc import Container, Sequence
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

import yaml
from pydantic import TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from crossfuse.models.catalog import CATALOG
from crossfuse.models.dcn import DCNOptions
from crossfuse.pipeline.config.model import model_options_class
from crossfuse.pipeline.config.schema import Config
from crossfuse.pipeline.config.section import Section
from crossfuse.pipeline.config.training import OtherLabel
from crossfuse.pipeline.config.yaml_loader import TextLoader, yaml_problem
from crossfuse.pipeline.data.features.kinds import FeatureConfig
from crossfuse.pipeline.errors import InputError, did_you_mean
from crossfuse.pipeline.system import limits

# Two spellings of one setting, so an override of either replaces both.
NORM_KEYS = "norm", "batch_norm"
_ALIKE_KINDS = {"id", "ids"}, {"ids", "sequence"}


def load_config(
    path: str | Path,
    overrides: Sequence[str] = (),
    drops_foreign_keys: bool = False,
    defaults: int | None = None,
) -> Config:
    """With `drops_foreign_keys`, keys of `model` that only other model types use are removed.

    `defaults` is the value of that key, unless the config has its own.
    """
    tree = overridden_tree(path, overrides)
    tree["defaults"] = tree.get("defaults") or defaults
    if drops_foreign_keys and isinstance(section := tree.get("model"), dict):
        with suppress(ValueError):
            options = model_options_class(section.get("type", DCNOptions.type))
            known = {field.name for each in CATALOG.values() for field in fields(each)}
            foreign = known - {field.name for field in fields(options)}
            tree["model"] = section = {k: v for k, v in section.items() if k not in foreign}
            given = {key: value for key, value in section.items() if value is not None}
            idle = TypeAdapter(options).validate_python(given).idle_keys()
            tree["model"] = {key: value for key, value in section.items() if key not in idle}
    return parse_config(tree, (), f"{path}, as overridden" if overrides else str(path))


def overridden_tree(path: str | Path, overrides: Sequence[str]) -> dict[str, Any]:
    try:
        with Path(path).open("rb") as file:
            tree = yaml.load(file.read(limits.CONFIG_BYTES + 1), TextLoader)
    except OSError as error:
        raise InputError(
            f"{path}: {error.strerror}. `crossfuse init` writes a config for your data."
        ) from None
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not a YAML config: {yaml_problem(error)}") from None
    if not isinstance(tree, dict):
        raise InputError(f"{path} holds no config keys. `crossfuse init` writes a config.")
    for override in overrides:
        _apply(tree, override)
    return tree


def parse_config(tree: dict[str, Any], overrides: Sequence[str], source: str) -> Config:
    tree = dict(tree)
    for override in overrides:
        _apply(tree, override)
    try:
        return Config.model_validate(tree)
    except ValidationError as error:
        # A misspelled key also makes the right one missing; the misspelling is the cause.
        first = min(error.errors(), key=lambda problem: problem["type"] == "missing")
        raise InputError(f"{source}: {_explain(first)}") from None


def _apply(tree: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    if not equals or not key:
        raise InputError(f"{override!r} is not an override. Write KEY=VALUE, as in train.epochs=3.")
    *parents, last = _split_key(key, tree.get("features") or ())
    if len(parents) > limits.NESTING:
        raise InputError(f"{key[:40]}...: the key is nested over {limits.NESTING} deep.")
    if parents[:1] == ["features"] and not tree.get("features"):
        raise InputError(f"{key}: the config lists no features to change. Run `crossfuse init`.")
    section = tree
    for depth, name in enumerate(parents):
        child = section.get(name) or {}
        if parents[0] == "features" and depth == 1 and isinstance(child, str):
            child = {"kind": child}
        if not isinstance(child, dict):
            raise InputError(f"{key}: {name} is a single value, with no keys inside it.")
        # A copy, since YAML anchors let several keys share one mapping.
        section[name] = dict(child)
        section = section[name]
    value = parse_value(key, text)
    if value is None and parents == ["features"] and last not in section:
        raise InputError(f"{key}: the config has no such feature.{did_you_mean(last, section)}")
    is_kind = parents[:1] == ["features"] and len(parents) == 2 and last == "kind"
    old_kind = section.get("kind")
    kinds = {str(old_kind), str(value)}
    if is_kind and old_kind != value and not any(kinds <= alike for alike in _ALIKE_KINDS):
        # Other kinds share few keys, so the old kind's go with it.
        section.clear()
    if is_kind and value == "sequence":
        # It takes its target's table.
        for key in ("size", "encoding", "min_count"):
            section.pop(key, None)
    if parents == ["model"] and last in NORM_KEYS and value is not None:
        for other in NORM_KEYS:
            section.pop(other, None)
    section[last] = value


def _split_key(key: str, columns: Container[str]) -> list[str]:
    """Splits on dots, except those inside a column's name."""
    section, _, rest = key.partition(".")
    if section != "features" or not rest:
        return key.split(".")
    column, _, option = rest.rpartition(".")
    has_option = column and rest not in columns and did_you_mean(option, FeatureConfig.model_fields)
    return [section, column, option] if has_option else [section, rest]


def parse_value(key: str, text: str) -> Any:
    """Only lists, mappings, quoted text and null are YAML: `>50K` and `*.parquet` are just text."""
    if text not in ("", "null") and text[0] not in "[{'\"":
        return text
    try:
        return yaml.load(text, TextLoader)
    except yaml.YAMLError as error:
        raise InputError(f"{key}: can't read {text!r}: {yaml_problem(error)}") from None


def _explain(problem: ErrorDetails) -> str:
    key = ".".join(str(name) for name in problem["loc"])
    if problem["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
        return _unknown_key(key, problem)
    if problem["type"] == "missing":
        return f"{key} is missing; add it."
    if problem["type"] == "value_error":
        reason = str(problem["ctx"]["error"])
        return f"{key}: {reason}".removeprefix(": ") + ("" if reason[-1] in ".?" else ".")
    expected = {
        "tuple_type": "should be a list, such as [64, 64]",
        "model_type": "should be a section of keys",
        "bool_parsing": f"should be true{', auto' if key.startswith('speed') else ''} or false",
    }.get(problem["type"], problem["msg"].removeprefix("Input ").split(", unable")[0])
    return f"{key} {expected[0].lower()}{expected[1:]}, not {problem['input']!r:.60}."


def _unknown_key(key: str, problem: ErrorDetails) -> str:
    *parents, name = map(str, problem["loc"])
    parent = ".".join(parents)
    if not parent and name.partition(".")[0] in Config.model_fields:
        return f"unknown key {key!r}. In a file, a key goes indented under its section."
    model_keys = {
        model_type: [field.name for field in fields(options)]
        for model_type, options in CATALOG.items()
    }
    owners = [model_type for model_type, keys in model_keys.items() if name in keys]
    if parent == "model" and owners:
        return f"{key} applies only to model.type {', '.join(owners)}. Set one, or remove the key."
    sections: dict[str, Any] = {
        section: field.annotation.model_fields
        for section, field in Config.model_fields.items()
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section)
    }
    sections[""] = Config.model_fields
    sections["model"] = sorted({name for keys in model_keys.values() for name in keys})
    sections |= {parent: OtherLabel.model_fields} if "other_labels" in parent else {}
    siblings = FeatureConfig.model_fields if problem["loc"][0] == "features" else sections[parent]
    for section, keys in sections.items():
        if section and section != parent and name in keys:
            return f"unknown key {key!r}. Did you mean '{section}.{name}'?"
    prefix = f"{parent}." if parent else ""
    hint = did_you_mean(name, siblings).replace("'", f"'{prefix}", 1)
    return f"unknown key {key!r}." + (hint or f" The keys here are {', '.join(siblings)}.")
