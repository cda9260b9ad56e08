"""Coordination between the processes of a multi-host run. With one process, nothing is communicated."""

import json
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from posejax.types import UserError


def connect_processes(coordinator: str | None, host_count: int | None, host_index: int | None) -> None:
    """Initialize `jax.distributed`. The `coordinator` "auto" lets JAX detect Slurm jobs and TPU VMs."""
    jax.config.update("jax_enable_preemption_service", False)  # It would consume SIGTERM.
    if coordinator == "auto":
        jax.distributed.initialize()
    elif coordinator and host_count and host_index is not None and host_index < host_count:
        # The coordinator binds to the given address, not to every interface.
        jax.distributed.initialize(
            coordinator, host_count, host_index, None, "deactivate", coordinator_bind_address=coordinator
        )
    elif (coordinator, host_count, host_index) != (None, None, None):
        raise UserError("Give --coordinator auto, or --coordinator ADDRESS:PORT with --hosts N and --host 0 to N - 1.")


def is_primary_process() -> bool:
    """Return whether this is the process that writes files."""
    return jax.process_index() == 0


def get_process_shard() -> slice:
    """Return this process's strided slice of a sequence that every process holds."""
    return slice(jax.process_index(), None, jax.process_count())


def get_batch_shardings(devices: Sequence[Any] = ()) -> tuple[NamedSharding, NamedSharding]:
    """Return the replicated and the first-axis sharding over `devices`, by default those of all hosts."""
    mesh = Mesh(np.array(devices or jax.devices()), "batch")
    return NamedSharding(mesh, PartitionSpec()), NamedSharding(mesh, PartitionSpec("batch"))


def gather_values(value: Any) -> list[Any]:
    """Return every process's JSON-serializable `value`. This is a blocking collective: all processes must call it."""
    if jax.process_count() == 1:
        return [value]
    payload = json.dumps(value).encode()
    padded_length = 1 << int(multihost_utils.process_allgather(np.int32(len(payload))).max()).bit_length()
    rows = multihost_utils.process_allgather(np.frombuffer(payload.ljust(padded_length), np.uint8))
    return [json.loads(row.tobytes()) for row in rows]
