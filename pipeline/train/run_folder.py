"""A run's folder in checkpoint storage. docs/architecture.md gives its layout."""

from dataclasses import dataclass

from crossfuse.pipeline.errors import RunError
from crossfuse.pipeline.storage import Folder

OWNER_FILE = "owner"


class TakenOverError(RunError):
    """Another driver has resumed this run, which is now its to record."""


@dataclass(frozen=True)
class RunFolder:
    """As one driver sees it: `owner` is that driver's random token."""

    root: Folder
    owner: str

    @property
    def blueprint(self) -> Folder:
        return self.root / "blueprint"

    @property
    def checkpoints(self) -> Folder:
        return self.root / "checkpoints"

    def claim(self) -> None:
        self.root.write(OWNER_FILE, self.owner.encode())

    def check_owner(self) -> None:
        """A driver that was taken for dead must not go on writing beside its successor."""
        if self.root.read(OWNER_FILE) != self.owner.encode():
            raise TakenOverError(f"Another job has resumed {self.root}, so this one stops.")
