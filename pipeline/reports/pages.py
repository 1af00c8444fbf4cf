"""Fills in the HTML pages, with users' text escaped. They have no script, and load nothing."""

from importlib.resources import files
from typing import Any

from jinja2 import Environment, StrictUndefined

MAPPED_FIELDS, LISTED_PAIRS = 20, 10


def render(template: str, /, **values: object) -> str:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    text = files(__package__).joinpath(template).read_text(encoding="utf-8")
    return environment.from_string(text).render(values)


def explanation_page(explanation: Any) -> str:
    """The page of `explain`. Its heat map has the fields of the strongest pairs."""
    pairs = explanation.pairs
    mapped = list(dict.fromkeys(name for pair in pairs for name in (pair.first, pair.second)))
    strengths = {(pair.first, pair.second): pair.strength for pair in pairs}
    return render(
        "explanation.html.jinja",
        **vars(explanation),
        mapped=mapped[:MAPPED_FIELDS],
        strengths=strengths | {(b, a): strength for (a, b), strength in strengths.items()},
        listed=pairs[:LISTED_PAIRS],
    )
