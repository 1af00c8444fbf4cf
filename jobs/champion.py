"""`crossfuse status`, `promote` and `rollback`"""

import time
from dataclasses import dataclass

from crossfuse.pipeline.errors import InputError
from crossfuse.pipeline.tracking.aliases import CHAMPION, PREVIOUS, Registry
from crossfuse.pipeline.tracking.nights import Night, Nights
from crossfuse.pipeline.tracking.registry import open_model, registered_version
from crossfuse.pipeline.tracking.store import connect, mlflow_errors

SHOWN_NIGHTS = 14


@dataclass(frozen=True)
class Aliases:
    name: str
    champion: str | None
    previous: str | None


@dataclass(frozen=True)
class StatusResult(Aliases):
    """`age_hours` counts from the champion's registration. `nights` has the oldest first.

    `bad_days` are those of `nights` that failed a check, and that no champion has learnt since.
    """

    age_hours: float | None
    newest_day: str | None
    is_stale: bool
    is_chosen_by_hand: bool
    rolled_back: list[str]
    bad_days: list[str]
    nights: list[Night]


def status(name: str, max_age_hours: float | None = None) -> StatusResult:
    """With `max_age_hours`, a champion that is older or missing is stale."""
    with mlflow_errors():
        registry = Registry.existing(name)
        age = newest_day = None
        if champion := registry.aliases().get(CHAMPION):
            version = registry.version(champion)
            age = (time.time() - version.creation_timestamp / 1000) / 3600
            newest_day = version.tags.get("newest_day")
        choice, nights = registry.choice(), Nights(registry.client, name).recent()[-SHOWN_NIGHTS:]
        tags = {registry.uri(version.version): version.tags for version in registry.versions()}
        promoted = [t for t in tags.values() if t.get("verdict") == "promoted"]
        learnt = ",".join(t.get("days", "") for t in promoted)
        return StatusResult(
            **vars(_aliases(registry)),
            age_hours=age,
            newest_day=newest_day,
            is_stale=max_age_hours is not None and (age is None or age > max_age_hours),
            is_chosen_by_hand=choice is not None and choice.version == champion,
            rolled_back=[uri for uri in tags if tags[uri].get("verdict") == "rolled_back"],
            bad_days=sorted(
                {n.date for n in nights if n.status == "bad_data" and n.date not in learnt}
            ),
            nights=nights,
        )


def promote(model: str) -> Aliases:
    """Makes a registered version the champion, once it is found to load. There is no gate."""
    if not model.startswith("models:/"):
        raise InputError(
            f"{model} is not a registered version. Give the URI that `train` printed, such as "
            "models:/NAME/3."
        )
    with open_model(model), mlflow_errors():
        name, version = registered_version(connect(), model)
        registry = Registry(name)
        if registry.version(version).tags.get("verdict") == "pending":
            raise InputError(f"{model} has no verdict yet. Let `crossfuse nightly` finish first.")
        registry.promote_by_hand(version, Nights(registry.client, name).last_date())
        return _aliases(registry)


def rollback(name: str) -> Aliases:
    """Makes `previous` the champion. Running the nights so far again leaves it there."""
    with mlflow_errors():
        registry = Registry.existing(name)
        registry.roll_back(Nights(registry.client, name).last_date())
        return _aliases(registry)


def _aliases(registry: Registry) -> Aliases:
    uris = {alias: registry.uri(version) for alias, version in registry.aliases().items()}
    return Aliases(registry.name, uris.get(CHAMPION), uris.get(PREVIOUS))
