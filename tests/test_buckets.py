"""Tests of `gs://` paths, on a local directory that stands in for the storage service."""

import os
from pathlib import Path

import numpy as np
import pytest
from etils.epath import backend, gpath
from fsspec.implementations.local import LocalFileSystem
from orbax.checkpoint._src.path import gcs_utils

import posejax
from posejax import outputs
from posejax.paths import parse_path
from tests.commands import TRAIN_BRIEFLY, read_weights, run_command


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """Return the directory behind gs://bucket. As in a real bucket, creating a directory has no effect."""

    class BucketFileSystem(LocalFileSystem):
        cachable = False

        @classmethod
        def _strip_protocol(cls, path):
            return os.fspath(path).replace("gs://", f"{tmp_path}/")

        def glob(self, path, **options):
            return [match.removeprefix(f"{tmp_path}/") for match in super().glob(path, **options)]

        def _open(self, path, mode="rb", **options):
            if "r" not in mode:
                Path(self._strip_protocol(path)).parent.mkdir(parents=True, exist_ok=True)
            return super()._open(path, mode, **options)

        def makedirs(self, *arguments, **options):
            pass

        mkdir = makedirs

    def create_store_spec(path):
        return {"driver": "file", "path": BucketFileSystem._strip_protocol(path)}

    monkeypatch.setattr(gpath, "_is_tf_installed", lambda: False)
    monkeypatch.setattr(backend.fsspec_backend, "fs", lambda _: BucketFileSystem())
    monkeypatch.setattr(gcs_utils, "_get_bucket_info", lambda _: gcs_utils._BucketInfo())
    monkeypatch.setattr(gcs_utils, "get_kvstore_for_gcs", create_store_spec)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    (tmp_path / "bucket").mkdir()
    yield tmp_path / "bucket"
    assert not list((tmp_path / "work").iterdir()), "A URL was used as a relative path."


@pytest.mark.slow
def test_train_and_eval_in_bucket_match_local_run(bucket, demo_data, brief_run):
    (bucket / "data").symlink_to(demo_data)
    command = [*TRAIN_BRIEFLY, "--data", "gs://bucket/data", "--out", "gs://bucket/run"]
    run_command(*command)
    assert "already finished" in run_command(*command)
    np.testing.assert_equal(read_weights("gs://bucket/run"), read_weights(brief_run))
    assert list((bucket / "run" / "logs").iterdir())
    options = {"protocols": "fusionnetv2"}
    actual = posejax.evaluate_run(
        "gs://bucket/run", data="gs://bucket/data", output_directory="gs://bucket/scores", **options
    )
    assert actual["protocols"] == posejax.evaluate_run(brief_run, data=demo_data, **options)["protocols"]
    assert "ADD" in run_command("compare", "gs://bucket/scores")


@pytest.mark.slow
def test_prepared_data_in_bucket_trains_as_local_data(bucket, demo_data, brief_run):
    pytest.importorskip("tensorflow")
    (bucket / "data").symlink_to(demo_data)
    run_command("prepare", "--data", "gs://bucket/data", "--out", "gs://bucket/prepared", "--patch-size", 64)
    run_command(*TRAIN_BRIEFLY, "--data", "gs://bucket/prepared", "--out", bucket / "run")
    np.testing.assert_equal(read_weights(bucket / "run"), read_weights(brief_run))


def test_claim_directory_in_bucket_refuses_second_writer_until_lease_expires(bucket, monkeypatch):
    directory = parse_path("gs://bucket/run")
    with outputs.claim_directory(directory, "run"):
        lease = (bucket / "run" / ".lease").read_bytes()
        with pytest.raises(posejax.UserError, match="Another process"), outputs.claim_directory(directory, "run"):
            pass
    (bucket / "run" / ".lease").write_bytes(lease)  # as after SIGKILL
    later_time = outputs.time.time() + 61
    monkeypatch.setattr(outputs.time, "time", lambda: later_time)
    with outputs.claim_directory(directory, "run"):
        assert (bucket / "run" / ".lease").read_bytes() != lease


def test_parse_path_restores_url_and_refuses_other_schemes(bucket):
    assert str(parse_path(Path("gs://bucket/run"))) == "gs://bucket/run"
    assert "s3:// is not supported" in run_command("demo", "--out", "s3://bucket/run", status=2)
