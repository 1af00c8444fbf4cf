"""A run's folder in checkpoint storage. docs/architecture.md gives its layout."""

from dataclasses import dataclass

from crossfuse.pipeline.errors import RunError
from crossfuse.pipeline.storage.locations import Folder

OWNER_FILE = "owner"


class TakenOverError(RunError):
    """Another driver has resumed this run, so this one must stop writing to it."""


@dataclass(frozen=True)
class RunFolder:
    """A run's folder. `owner` is this driver's random token, which `claim` stores there."""

    root: Folder
    owner: str

    @property
    def spec(self) -> Folder:
        return self.root / "blueprint"

    @property
    def checkpoints(self) -> Folder:
        return self.root / "checkpoints"

    @property
    def start(self) -> Folder:
        """A copy of the model of `train.start_from`, since its alias may move before a resume."""
        return self.root / "start"

    def claim(self) -> None:
        self.root.write(OWNER_FILE, self.owner.encode())

    def check_owner(self) -> None:
        """Raises TakenOverError if another driver has claimed the folder since."""
        if self.root.read(OWNER_FILE) != self.owner.encode():
            raise TakenOverError(f"Another job has resumed {self.root}, so this one stops.")
