"""A method that another package registers through the entry-point group `posejax.methods`."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import posejax
from data_pipelines.layouts import open_dataset
from posejax.evaluation.results import read_results


@pytest.fixture
def installed_plugin(tmp_path, monkeypatch):
    """Build a wheel of tests/plugin without a network, and install it into a directory on `sys.path`."""
    source = shutil.copytree(Path(__file__).parent / "plugin", tmp_path / "plugin")
    program = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", program], cwd=source, check=True, capture_output=True)
    shutil.unpack_archive(next(source.glob("dist/*.whl")), tmp_path / "site", "zip")
    monkeypatch.syspath_prepend(tmp_path / "site")


def test_installed_method_is_trained_and_evaluated(installed_plugin, demo_data, tmp_path):
    estimator = posejax.train_model(tmp_path / "run", data=demo_data, model="centroid", steps=200, check_labels=False)
    offsets = estimator.variables["offset"]["params"]["offsets"]
    assert (offsets[:, 2] > 0.01).all()  # An object's origin is behind its visible surface.

    metrics = posejax.evaluate_run(tmp_path / "run", data=demo_data, output_directory=tmp_path, protocols="linemod")
    assert (metrics["method"], metrics["count"], metrics["misses"]) == ("centroid", 24, 0)
    expected = [instance.pose.translation for frame in open_dataset(demo_data).frames for instance in frame.instances]
    actual = [result.pose.translation for result in read_results(tmp_path / "results.csv")]
    assert abs(np.subtract(actual, expected).mean(axis=0)[2]) < offsets[:, 2].min() / 2


def test_unknown_method_error_lists_installed_methods(installed_plugin, demo_data, tmp_path):
    with pytest.raises(posejax.UserError, match=r"no model 'centriod'.*hybrid.*centroid"):
        posejax.train_model(tmp_path / "run", data=demo_data, model="centriod")
