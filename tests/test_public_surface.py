"""Programs depend on what public_surface.txt lists, so no line may ever leave it."""

import inspect
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import get_args, get_type_hints

import typer

import crossfuse
from crossfuse.jobs.cli.app import app
from crossfuse.models import layers, options
from crossfuse.models.catalog import CATALOG
from crossfuse.pipeline.config.schema import Config
from crossfuse.pipeline.data.features.kinds import FeatureConfig


def json_keys(path, kind):
    if is_dataclass(kind):
        for field in fields(kind):
            yield f"json {path}.{field.name}"
            yield from json_keys(f"{path}.{field.name}", get_type_hints(kind)[field.name])
    for inner in get_args(kind):
        yield from json_keys(path, inner)


def arguments(name, function):
    yield f"python {name}"
    for place, argument in enumerate(inspect.signature(function).parameters.values()):
        where = "keyword" if argument.kind == argument.KEYWORD_ONLY else place
        default = "" if argument.default is argument.empty else f" = {argument.default!r}"
        yield f"python {name}({where}: {argument.name}{default})"


def flags(path, command):
    for name, inner in getattr(command, "commands", {}).items():
        yield f"command {path}{name}"
        yield from flags(f"{path}{name} ", inner)
    for parameter in command.params:
        spellings = [*parameter.opts, *parameter.secondary_opts]
        yield from (f"command {path}{flag}" for flag in spellings if flag.startswith("-"))


# What docs/own-model.md offers to a user's own towers.
FOR_TOWERS = {
    layers: "Towers Fields stacked stacked_width mlp deep_tower output_unit",
    options: "ModelOptions EmbeddingOptions DeepOptions RowShape Field",
}
MEMBERS = {
    layers.Towers: "parts",
    options.ModelOptions: "build",
    options.DeepOptions: "normalisation",
    options.RowShape: "fields names",
}


def for_towers():
    for module, names in FOR_TOWERS.items():
        for name in names.split():
            thing, path = getattr(module, name), f"{module.__name__.partition('.')[2]}.{name}"
            yield from [f"python {path}"] if thing is layers.Towers else arguments(path, thing)
            for member in MEMBERS.get(thing, "").split():
                value = getattr(thing, member)
                yield from arguments(f"{path}.{member}", getattr(value, "fget", value))


def surface():
    yield from for_towers()
    for name in crossfuse.__all__:
        if inspect.isclass(thing := getattr(crossfuse, name)):
            yield f"python {name}"
            for member, value in vars(thing).items():
                if not member.startswith("_"):
                    yield from arguments(f"{name}.{member}", getattr(value, "fget", value))
        else:
            yield from arguments(name, thing)
            yield from json_keys(name, get_type_hints(thing)["return"])
    yield from flags("", typer.main.get_command(app))
    for section, field in Config.model_fields.items():
        yield f"config {section}"
        yield from (
            f"config {section}.{key}" for key in getattr(field.annotation, "model_fields", ())
        )
    yield from (f"config features.COL.{key}" for key in FeatureConfig.model_fields)
    for model, keys in CATALOG.items():
        yield from (f"config model.{field.name} of {model}" for field in fields(keys))


def test_it_is_as_listed():
    listed = set(Path(__file__).with_name("public_surface.txt").read_text().splitlines())
    found = set(surface())
    assert sorted(listed - found) == [], "Users' programs would break."
    assert sorted(found - listed) == [], "List these, if they are meant to stay."
