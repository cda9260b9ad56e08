"""Input pipeline benchmarks. As a script, it writes and streams 10,000 and then 100,000 generated records."""

import atexit
import resource
import shutil
import tempfile
import time
from collections.abc import Iterator
from itertools import count, cycle, islice
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.harness import Case
from data_pipelines.demo_objects import create_demo_objects, render_demo_frames
from data_pipelines.records.extraction import INDEX_DTYPE, extract_records
from data_pipelines.records.sampling import IndexSampler
from data_pipelines.tfds.builder import write_records
from data_pipelines.tfds.stream import StreamStore
from posejax.types import Patch

_BATCH_SIZE = 64
_PATCH_SIZE = 128
_BATCHES_PER_CALL = 16  # Several batches per call amortize those that the stream has prefetched.


def _create_record_stream(output_directory: Path, record_count: int) -> Iterator[Patch]:
    """Write `record_count` records, cycling over those of 20 rendered frames, and return their shuffled batches."""
    objects = create_demo_objects()
    frames = render_demo_frames(objects, 20, 0)
    patches = [patch for frame in frames for patch, _ in extract_records(frame, objects, _PATCH_SIZE, 2.0)]
    splits = {"train": (record_count, islice(cycle(patches), record_count))}
    shard_paths = sorted(write_records(output_directory, "custom", splits, _PATCH_SIZE).glob("*.array_record-*"))
    store = StreamStore(shard_paths, [np.zeros(record_count, INDEX_DTYPE)], _PATCH_SIZE)
    sampler = IndexSampler(0, (record_count,), (1,))
    return store.fetch_batches(
        sampler.sample_indices(start + np.arange(_BATCH_SIZE)) for start in count(0, _BATCH_SIZE)
    )


def build_tfdata_case() -> Case:
    """Compare streaming one record with decoding and cropping the three PNG files of a 640 x 480 frame on one core."""
    directory = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, directory)
    batches = _create_record_stream(directory, 2000)
    frame = next(render_demo_frames(create_demo_objects(), 1, 0))
    images = [frame.read_rgb(), np.uint16(1000 * frame.read_depth()), np.uint8(255) * frame.instances[0].read_mask()]
    for index, image in enumerate(images):
        # Reflection padding preserves the per-pixel noise, which dominates the decoding time.
        padded_image = np.pad(image, [(0, 240), (0, 320), (0, 0)][: image.ndim], "reflect")
        Image.fromarray(padded_image).save(directory / f"{index}.png")

    def read_batches() -> None:
        for _ in range(_BATCHES_PER_CALL):
            next(batches)

    def decode_frame() -> list[np.ndarray]:
        return [np.array(Image.open(directory / f"{index}.png"))[100:228, 100:228] for index in range(3)]

    record_count = _BATCHES_PER_CALL * _BATCH_SIZE
    return Case(read_batches, decode_frame, "decoding whole frames", item_count=record_count, baseline_item_count=1)


def main() -> None:
    """Print the write time, the read time and the peak memory for each record count."""
    for record_count in (10_000, 100_000):
        with tempfile.TemporaryDirectory() as directory:
            write_start_time = time.perf_counter()
            batches = _create_record_stream(Path(directory), record_count)
            read_start_time, cpu_start_time = time.perf_counter(), time.process_time()
            for _ in islice(batches, record_count // _BATCH_SIZE):
                pass
            read_seconds, cpu_seconds = time.perf_counter() - read_start_time, time.process_time() - cpu_start_time
            print(
                f"{record_count:,} records: written in {read_start_time - write_start_time:.1f} s, "
                f"read in {read_seconds:.1f} s ({record_count / cpu_seconds:,.0f} per CPU second). "
                f"Peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.2f} GB."
            )


if __name__ == "__main__":
    main()
