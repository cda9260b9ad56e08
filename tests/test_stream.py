"""Tests of prepared TFDS records and their tf.data stream."""

import json
import os
import shutil

import numpy as np
import pytest

pytest.importorskip("tensorflow", reason="TensorFlow has no build for this Python")

from data_pipelines.layouts import open_dataset
from data_pipelines.records.stores import MemoryStore
from data_pipelines.records.training_data import RecordTrainingData
from data_pipelines.sources import directory
from data_pipelines.sources.preparation import open_stream_store
from data_pipelines.tfds import builder
from data_pipelines.tfds.buffers import BatchPool
from data_pipelines.tfds.stream import StreamStore
from data_pipelines.tfds.tensorflow_setup import tfds
from posejax.config.overrides import resolve_config
from posejax.inputs.patches import create_blank_patch
from tests.commands import SMALL_CONFIG, TRAIN, TRAIN_BRIEFLY, create_shared_directory, read_weights, run_command
from tests.layouts import edit_json
from tests.test_docs import read_examples

PREPARE = ["prepare", "--patch-size", "64"]


@pytest.fixture(scope="module")
def prepared_data(demo_data, tmp_path_factory):
    def prepare_records(output_directory):
        with pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.setattr(builder, "_SHARD_BYTES", 2 << 20)
            run_command(*PREPARE, "--data", demo_data, "--out", output_directory)

    return create_shared_directory(tmp_path_factory, "prepared", prepare_records)


@pytest.fixture
def small_data(demo_data, tmp_path):
    """Return a data directory with 12 training frames."""
    root = shutil.copytree(demo_data, tmp_path / "data", ignore=shutil.ignore_patterns("train"))
    (root / "test").rename(root / "train")
    return root


def test_tfds_reads_prepared_shards(prepared_data, demo_data):
    tfds_builder = tfds.builder_from_directory(prepared_data / "pose_records" / "custom" / "1.0.0")
    assert tfds_builder.info.splits["train"].num_shards == 4
    records = tfds_builder.as_data_source(split="train")
    memory_store = MemoryStore([open_dataset(demo_data, "train")], 64, 2.0)
    assert len(records) == 240
    for name, expected_field in next(memory_store.fetch_batches([201]))._asdict().items():
        np.testing.assert_array_equal(records[201][name], expected_field, strict=True)
    example = read_examples("data.md")[0].replace("prepared/ycbv", str(prepared_data)).replace("ycbv", "custom")
    exec(example, namespace := {})
    assert len(namespace["records"]) == 240
    assert tfds.core.utils.gcs_utils._is_gcs_disabled


def test_stream_store_matches_memory_store_for_any_shard_and_step(prepared_data, demo_data):
    data_config = resolve_config(SMALL_CONFIG | {"data.splits": ("train", "test"), "data.weights": (1, 3)}).data
    datasets = [open_dataset(demo_data, split) for split in data_config.splits]
    stores = MemoryStore(datasets, 64, 2.0), open_stream_store(prepared_data, data_config.splits)
    memory_data, stream_data = (RecordTrainingData(datasets, store, data_config, 1, True) for store in stores)
    assert memory_data.fingerprint == stream_data.fingerprint
    np.testing.assert_equal(stream_data.validation_patches, memory_data.validation_patches)
    for step in (0, 10**7):
        positions = 8 * step + np.arange(40).reshape(5, 8)
        expected, actual = (list(x.fetch_records(x.sample_records(positions))) for x in (memory_data, stream_data))
        np.testing.assert_equal(actual, expected)


def test_fetch_batches_joins_chunks_and_preserves_earlier_batches(prepared_data, demo_data):
    index_batches = [np.random.default_rng(size).integers(240, size=size) for size in (1, 64, 65, 0, 700, 128, 64, 700)]
    stores = open_stream_store(prepared_data, ("train",)), MemoryStore([open_dataset(demo_data, "train")], 64, 2.0)
    np.testing.assert_equal(*(list(store.fetch_batches(index_batches)) for store in stores))


def test_allocate_batch_reuses_memory_only_after_last_view_is_released():
    pool = BatchPool(create_blank_patch(8))
    view = pool.allocate_batch(4).rgb[1:].ravel()
    address, second_batch = view.base.ctypes.data, pool.allocate_batch(4)
    assert second_batch.rgb.ctypes.data != address
    del view
    assert pool.allocate_batch(4).rgb.ctypes.data == address


@pytest.mark.slow
def test_train_on_prepared_data_gives_identical_weights(prepared_data, brief_run, tmp_path):
    run_command(*TRAIN_BRIEFLY, "--data", prepared_data, "--out", tmp_path, "--set", "data.stream=true")
    np.testing.assert_equal(read_weights(tmp_path), read_weights(brief_run))


def test_eval_scores_all_prepared_records_without_source_directory(prepared_data, demo_run, tmp_path):
    standalone_data, output_directory = shutil.copytree(prepared_data, tmp_path / "standalone"), tmp_path / "out"
    edit_json(standalone_data / "prepared.json", lambda manifest: manifest.update(source=str(tmp_path / "missing")))
    metrics = []
    for data_directory in (prepared_data, standalone_data):
        run_command("eval", demo_run, "--data", data_directory, "--out", output_directory, "--protocol", "fusionnetv2")
        metrics.append(json.loads((output_directory / "metrics.json").read_text()))
    assert (metrics[1]["count"], metrics[1]["misses"]) == (24, 0)
    assert metrics[0]["protocols"] == metrics[1]["protocols"]
    shard_path = next(standalone_data.rglob("*-test.array_record-*"))
    shard_path.write_bytes(shard_path.read_bytes()[:70_000])
    assert "damaged" in run_command("eval", demo_run, "--data", standalone_data, "--out", output_directory, status=2)


def test_prepare_rebuilds_incomplete_or_stale_output(small_data, tmp_path):
    prepare_command = [*PREPARE, "--data", small_data, "--out", tmp_path / "out"]
    train_command = [*TRAIN, "--data", tmp_path / "out", "--out", tmp_path / "run"]
    image_path = small_data / "train" / "000000" / "rgb" / "000009.jpg"
    image_bytes = image_path.read_bytes()
    image_path.write_bytes(image_bytes[:2000])
    assert "000009.jpg" in run_command(*prepare_command, "--no-check", status=2)
    assert "no data set" in run_command(*train_command, status=2)
    image_path.write_bytes(image_bytes)
    assert "24 in train" in run_command(*prepare_command)
    assert "up to date" in run_command(*prepare_command)
    os.utime(image_path, (0, 0))
    assert "stale" in run_command(*train_command, status=2)
    assert "up to date" not in run_command(*prepare_command)
    assert "not a prepared directory" in run_command(*PREPARE, "--data", small_data, "--out", tmp_path, status=2)


def test_open_records_streams_data_that_exceeds_memory(small_data, tmp_path, monkeypatch):
    monkeypatch.setattr(directory.platformdirs, "user_cache_path", lambda _: tmp_path / "cache")
    source = directory.DirectorySource(small_data)
    datasets, data_config = [source.read_split("train")], resolve_config(SMALL_CONFIG).data
    assert isinstance(source.open_records(datasets, data_config), MemoryStore)
    monkeypatch.setattr(directory, "_MAX_MEMORY_FRACTION", 1e-9)
    assert isinstance(source.open_records(datasets, data_config), StreamStore)
