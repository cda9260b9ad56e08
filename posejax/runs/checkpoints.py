"""A run's Orbax checkpoints. Variables and optimizer state are separate items, so prediction reads only the first."""

import logging
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from posejax.files import read_json, translate_read_errors
from posejax.paths import is_remote, resolve_path
from posejax.types import UserError

logger = logging.getLogger(__name__)


def get_checkpoint_steps(run_directory: Path) -> list[int]:
    """Return the steps of the completely written checkpoints, latest first."""
    directory = run_directory / "checkpoints"
    paths = [path for path in directory.iterdir() if path.name.isdigit()] if directory.exists() else []
    return sorted((int(path.name) for path in paths if ocp.utils.is_checkpoint_finalized(path)), reverse=True)


@contextmanager
def open_checkpoint_writer(run_directory: Path) -> Iterator[ocp.CheckpointManager]:
    """Yield the manager, which keeps the two latest checkpoints. Exiting the context waits for a pending save."""
    policy = ocp.checkpoint_managers.LatestN(2)
    options = ocp.CheckpointManagerOptions(preservation_policy=policy, cleanup_tmp_directories=True)
    manager = ocp.CheckpointManager(resolve_path(run_directory) / "checkpoints", options=options)
    try:
        yield manager
    finally:
        with _translate_save_errors(manager):
            manager.close()


@contextmanager
def _translate_save_errors(manager: ocp.CheckpointManager) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
        raise UserError(
            f"A checkpoint could not be saved in {manager.directory}: {str(error).split(' [', 1)[0]}. "
            "The previous checkpoint is intact. Free disk space, and repeat the command."
        ) from error


def _compute_checksum(tree: Any) -> int:
    """Return the CRC-32 of the arrays in `tree`. TensorStore does not detect altered array data."""
    arrays = (np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(tree))
    return reduce(lambda checksum, data: zlib.crc32(data, checksum), arrays, 0)


def save_checkpoint(manager: ocp.CheckpointManager, step: int, items: dict[str, Any]) -> None:
    """Start an atomic save of `items` in the background."""
    arguments = ocp.args.Composite(**{name: ocp.args.StandardSave(tree) for name, tree in items.items()})
    with _translate_save_errors(manager):
        manager.wait_until_finished()
        # On a full disk, Orbax would log a traceback for each array.
        free_bytes = np.inf if is_remote(manager.directory) else shutil.disk_usage(manager.directory).free
        if free_bytes < sum(array.nbytes for array in jax.tree.leaves(items)):
            raise OSError(f"only {free_bytes / 1e6:.1f} MB is free")
        checksums = {name: _compute_checksum(tree) for name, tree in items.items()}
        manager.save(step, args=arguments, force=True, custom_metadata={"checksums": checksums})


def _restore_items(path: Path, template: dict[str, Any]) -> dict[str, Any]:
    arguments = ocp.args.Composite(**{name: ocp.args.StandardRestore(tree) for name, tree in template.items()})
    # Orbax raises a plain `Exception` for a failed read.
    with translate_read_errors(path, "a checkpoint of this run's model", Exception):
        with ocp.Checkpointer(ocp.CompositeCheckpointHandler()) as checkpointer:
            items = dict(checkpointer.restore(path, args=arguments).items())
        checksums = (read_json(path / "_CHECKPOINT_METADATA").get("custom_metadata") or {}).get("checksums", {})
        for name in checksums.keys() & items.keys():
            if _compute_checksum(items[name]) != checksums[name]:
                raise ValueError(f"the checksum of {name} is wrong")
    return items


def restore_checkpoint(
    run_directory: Path, template: dict[str, Any], sharding: jax.sharding.Sharding
) -> tuple[dict[str, Any], int]:
    """Return the items in `template` from the latest intact checkpoint under `sharding`, and that checkpoint's step."""
    template = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), template)
    failures = []
    for step in get_checkpoint_steps(run_directory):
        try:
            items = _restore_items(resolve_path(run_directory) / "checkpoints" / str(step), template)
        except UserError as error:
            failures.append(str(error).split(" [", 1)[0])
            continue
        for failure in failures:
            logger.warning(f"{failure}. It is damaged, so the checkpoint at step {step:,} is used.")
        return items, step
    if failures:
        raise UserError(f"{failures[0]}. {run_directory} has no intact checkpoint.")
    raise UserError(f"{run_directory} has no checkpoint. Run its `posejax train` command again.")


def delete_later_checkpoints(run_directory: Path, step: int) -> None:
    """Delete the damaged checkpoints that `restore_checkpoint` skipped to return `step`."""
    for later_step in filter(step.__lt__, get_checkpoint_steps(run_directory)):
        epath.Path(run_directory / "checkpoints" / str(later_step)).rmtree()
