"""The memory that this process and its devices may use."""

from pathlib import Path

import jax
import psutil


def get_memory_limit(root: Path = Path("/")) -> int:
    """Return the lowest of the machine's memory and the limits of the process's cgroups (v1 or v2), in bytes."""
    limits, membership_path = [psutil.virtual_memory().total], root / "proc/self/cgroup"
    for line in membership_path.read_text().splitlines() if membership_path.exists() else ():
        _, controllers, group = line.split(":", 2)
        file_name = "memory.limit_in_bytes" if controllers else "memory.max"
        # In a container, the process's own group is mounted at the root.
        for ancestor in (relative_group := Path(group.lstrip("/")), *relative_group.parents):
            path = root / "sys/fs/cgroup" / controllers / ancestor / file_name
            if path.exists() and (text := path.read_text().strip()).isdigit():
                limits.append(int(text))
    return min(limits)


def get_device_memory_limit() -> int:
    """Return the bytes that one device may use. CPU devices divide the process's limit."""
    statistics = jax.local_devices()[0].memory_stats() or {}
    return statistics.get("bytes_limit") or get_memory_limit() // jax.local_device_count()
