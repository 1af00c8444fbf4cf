"""A registered model's champion, and moving that alias."""

import json
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

from crossfuse.pipeline.errors import InputError, did_you_mean
from crossfuse.pipeline.tracking.store import (
    NOT_FOUND,
    connect,
    every_page,
    is_forbidden,
    is_unity_catalog,
    registry_tags,
    require_embedded_store,
)

if TYPE_CHECKING:
    from mlflow.entities.model_registry import ModelVersion, RegisteredModel

CHAMPION, PREVIOUS = "champion", "previous"
CHOICE_TAG, BASELINE_TAG = "crossfuse.by_hand", "baseline"
MAX_TAG_LENGTH = 2000


@dataclass(frozen=True)
class ManualChoice:
    """A person made `version` the champion. The nights up to `through` must not undo that."""

    version: str
    through: str
    at: float


class Registry:
    def __init__(self, name: str) -> None:
        self.name, self.client = name, connect()

    @classmethod
    def existing(cls, name: str) -> "Registry":
        require_embedded_store(f"The model {name!r} can't be found")
        registry = cls(name)
        if registry._model() is None:
            known = [model.name for model in every_page(registry.client.search_registered_models)]
            raise InputError(f"No model called {name!r} is registered.{did_you_mean(name, known)}")
        return registry

    def uri(self, version: str) -> str:
        return f"models:/{self.name}/{version}"

    def aliases(self) -> dict[str, str]:
        model = self._model()
        found = {alias: str(version) for alias, version in model.aliases.items()} if model else {}
        # They are equal after a crash between a promotion's two moves, or see `_clear_previous`.
        if found.get(PREVIOUS) == found.get(CHAMPION):
            found.pop(PREVIOUS, None)
        return found

    def choice(self) -> ManualChoice | None:
        model = self._model()
        (key,) = registry_tags({CHOICE_TAG: ""})
        text = model.tags.get(key) if model else None
        return None if text is None else ManualChoice(**json.loads(text))

    def version(self, version: str) -> "ModelVersion":
        return self.client.get_model_version(self.name, version)

    def versions(self) -> "list[ModelVersion]":
        """The model's versions, the newest first."""
        found = every_page(self.client.search_model_versions, f"name = {self.name!r}")
        # Its search leaves the tags out.
        found = [self.version(each.version) for each in found] if is_unity_catalog() else found
        return sorted(found, key=lambda version: -int(version.version))

    def was_champion(self, uri: str) -> bool:
        """Whether a version is the champion, or was one. One that was deleted counts as such."""
        version, known = uri.rpartition("/")[2], {str(v.version): v.tags for v in self.versions()}
        if version not in known or known[version].get("verdict") == "rolled_back":
            return True
        replaced = {tags.get("replaced") for tags in known.values()}
        return version in replaced or version == self.aliases().get(CHAMPION)

    def tag(self, version: str, tags: Mapping[str, str]) -> None:
        for key, text in registry_tags(tags).items():
            self.client.set_model_version_tag(self.name, version, key, text[:MAX_TAG_LENGTH])

    def promote(self, version: str, replaces: str | None, choice: ManualChoice | None) -> bool:
        """Moves the champion for a night. False if a person has moved it since the night began.

        MLflow can't compare and swap. A person's choice is recorded before the alias moves, so one
        that lands between our look and our move is seen afterwards, and put back.
        """
        aliases = self.aliases()
        if (aliases.get(CHAMPION), self.choice()) != (replaces, choice):
            return False
        self._set_champion(version, replaces)
        if (latest := self.choice()) == choice:
            return True
        assert latest is not None
        self._point(CHAMPION, latest.version)
        self._point(PREVIOUS, self.version(latest.version).tags.get("replaced"))
        return False

    def promote_by_hand(self, version: str, through: str) -> None:
        champion = self.aliases().get(CHAMPION)
        self._record(version, through)
        # Beside an earlier baseline, every candidate from this version might be rejected.
        tags = {"verdict": "promoted", "reason": "Promoted by hand.", BASELINE_TAG: version}
        self.tag(version, tags)
        if champion != version:
            self._set_champion(version, champion)

    def roll_back(self, through: str) -> None:
        """Restores `previous`, which steps back too, so a second rollback goes further back."""
        aliases = self.aliases()
        if (champion := aliases.get(CHAMPION)) is None:
            raise InputError(f"{self.name} has no champion to roll back.")
        if (earlier := aliases.get(PREVIOUS) or self._replaced(champion)) is None:
            raise InputError(
                f"{self.name} has no champion before version {champion}. To choose another, "
                "use `crossfuse promote`."
            )
        self._record(earlier, through)
        self._point(CHAMPION, earlier)
        self.tag(champion, {"verdict": "rolled_back"})
        self._point(PREVIOUS, self._replaced(earlier))

    def _set_champion(self, version: str, replaces: str | None) -> None:
        if replaces is not None:
            self.tag(version, {"replaced": replaces})
            self._point(PREVIOUS, replaces)
        self._point(CHAMPION, version)

    def _replaced(self, version: str) -> str | None:
        """The champion before this one, if it is still there and was not itself rolled back."""
        replaced = self.version(version).tags.get("replaced")
        usable = [str(v.version) for v in self.versions() if v.tags.get("verdict") != "rolled_back"]
        return replaced if replaced in usable else None

    def _record(self, version: str, through: str) -> None:
        choice = json.dumps(asdict(ManualChoice(version, through, time.time())))
        self.client.set_registered_model_tag(
            self.name, *registry_tags({CHOICE_TAG: choice}).popitem()
        )

    def _point(self, alias: str, version: str | None) -> None:
        if version is None:
            self._clear_previous()
        else:
            self.client.set_registered_model_alias(self.name, alias, version)

    def _clear_previous(self) -> None:
        """Deleting an alias takes MANAGE. A user with EDIT points it at the champion instead."""
        try:
            self.client.delete_registered_model_alias(self.name, PREVIOUS)
        except Exception as error:
            if not is_forbidden(error):
                raise
            self._point(PREVIOUS, self.aliases()[CHAMPION])

    def _model(self) -> "RegisteredModel | None":
        from mlflow.exceptions import MlflowException

        try:
            return self.client.get_registered_model(self.name)
        except MlflowException as error:
            if error.error_code not in NOT_FOUND:
                raise
            return None
