"""Fills in a page's template, with users' text escaped."""

from importlib.resources import files

from jinja2 import Environment, StrictUndefined


def render(package: str, template: str, /, **values: object) -> str:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    text = files(package).joinpath(template).read_text(encoding="utf-8")
    return environment.from_string(text).render(values)
