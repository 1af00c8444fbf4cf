"""An explanation as a page. It has no script, and loads nothing."""

from typing import Any

from crossfuse.pipeline.pages import render

MAPPED_FIELDS, LISTED_PAIRS = 20, 10


def page(explanation: Any) -> str:
    """The heat map has the fields of the strongest pairs."""
    pairs = explanation.pairs
    mapped = list(dict.fromkeys(name for pair in pairs for name in (pair.first, pair.second)))
    strengths = {(pair.first, pair.second): pair.strength for pair in pairs}
    return render(
        __package__,
        "page.html.jinja",
        **vars(explanation),
        mapped=mapped[:MAPPED_FIELDS],
        strengths=strengths | {(b, a): strength for (a, b), strength in strengths.items()},
        listed=pairs[:LISTED_PAIRS],
    )
