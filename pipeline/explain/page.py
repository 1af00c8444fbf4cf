"""An explanation as a page. It has no script, and loads nothing."""

from importlib.resources import files
from typing import Any

from jinja2 import Environment, StrictUndefined

MAPPED_FIELDS, LISTED_PAIRS = 20, 10


def page(explanation: Any) -> str:
    """The heat map has the fields of the strongest pairs."""
    pairs = explanation.pairs
    mapped = list(dict.fromkeys(name for pair in pairs for name in (pair.first, pair.second)))
    strengths = {(pair.first, pair.second): pair.strength for pair in pairs}
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    template = files(__package__).joinpath("page.html.jinja").read_text(encoding="utf-8")
    return environment.from_string(template).render(
        vars(explanation),
        mapped=mapped[:MAPPED_FIELDS],
        strengths=strengths | {(b, a): strength for (a, b), strength in strengths.items()},
        listed=pairs[:LISTED_PAIRS],
    )
