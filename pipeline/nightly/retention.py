"""Removes old versions and checkpoints, but none that an alias, a warm start or the gate needs."""

import logging

from crossfuse.pipeline.storage.locations import Folder
from crossfuse.pipeline.tracking import artifacts
from crossfuse.pipeline.tracking.aliases import BASELINE_TAG, Registry
from crossfuse.pipeline.tracking.registry import ARTIFACT
from crossfuse.pipeline.tracking.store import FOLDER_TAG, is_forbidden

log = logging.getLogger(__name__)


def prune(registry: Registry, runs: Folder, keep_versions: int) -> None:
    """Removes only what `nightly` made. Call it with the lock held, after a verdict."""
    client, aliased = registry.client, set(registry.aliases().values())
    versions = [version for version in registry.versions() if "days" in version.tags]
    # The latest candidate keeps its checkpoint too, in case it is promoted by hand.
    needed = [v for place, v in enumerate(versions) if place == 0 or str(v.version) in aliased]
    folders = {client.get_run(str(v.run_id)).data.tags.get(FOLDER_TAG, "") for v in needed}
    for name in set(runs.names()) - {Folder(folder).name for folder in folders}:
        (runs / name).remove()
    aliased |= {v.tags.get(BASELINE_TAG, "") for v in versions if str(v.version) in aliased}
    try:
        for version in (v for v in versions[keep_versions:] if str(v.version) not in aliased):
            run = client.get_run(str(version.run_id)).info
            # Removing nothing takes the same permission, so no version goes without its files.
            artifacts.remove_folder(client, run, "nothing")
            client.delete_model_version(registry.name, version.version)
            artifacts.remove_folder(client, run, ARTIFACT)
    except Exception as error:
        if not is_forbidden(error):
            raise
        log.warning(
            f"Old versions of {registry.name} are kept: deleting them takes MLflow's MANAGE "
            "permission on the model and its experiment. Grant it, or raise nightly.keep_versions."
        )
