"""What the commands share: their common arguments, and how a result is printed."""

import json
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import Annotated, Any, TypeVar

from typer import Argument, Context, Option


def option(metavar: str, text: str) -> Any:
    return Option(metavar=metavar, help=text)


Result = TypeVar("Result")
Word = str | None
Words = list[str] | None
Json = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]
Data = Annotated[str, Argument(metavar="DATA", help="A Parquet file, folder or quoted glob.")]
Model = Annotated[
    str, Argument(metavar="MODEL", help="An MLflow URI such as models:/ads/3, or a model's folder.")
]
Overrides = Annotated[Words, Argument(metavar="KEY=VALUE", help="Such as model.type=drim.")]
Address = Annotated[str | None, option("URL", "Ray's dashboard. Default: RAY_API_SERVER_ADDRESS.")]
JobId = Annotated[str, Argument(metavar="JOB", help="The id that `submit` printed.")]
Name = Annotated[str, Argument(metavar="NAME", help="The config's name.")]
CONFIG_HELP = "A YAML file, as `init` writes."
ConfigFile = Annotated[str, Argument(metavar="CONFIG", help=CONFIG_HELP)]


def given(context: Context) -> dict[str, Any]:
    """A command's options, for a public function whose arguments have the same names."""
    return {key: value for key, value in context.params.items() if key != "as_json"}


def run(job: Callable[[], Result], summary: Callable[[Result], str], as_json: bool) -> Result:
    # Standard output is the result's alone, whatever a library prints.
    with redirect_stdout(sys.stderr):
        result: Any = job()
    print(json.dumps(asdict(result)) if as_json else summary(result))
    return result
