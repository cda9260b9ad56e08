"""Tests of the type conversion and validation of config overrides."""

import pytest

from posejax.config.overrides import resolve_config
from posejax.types import UserError
from tests.commands import run_command


def test_resolve_config_converts_strings_to_default_types():
    overrides = {
        "optimiser.learning_rate": "1",
        "model.ebb": "false",
        "data.splits": "a,b",
        "data.weights": "(1, 0.5)",
        "data.objects": "6",
    }
    config = resolve_config(overrides)
    assert (config.optimiser.learning_rate, config.model.ebb, config.data.objects) == (1.0, False, "6")
    assert (config.data.splits, config.data.weights) == (("a", "b"), (1, 0.5))


@pytest.mark.parametrize(
    ("key", "value", "expected_message"),
    [
        ("batchsize", "4", "nearest are: batch_size"),
        ("batch_size", "big", "like 16"),
        ("batch_size", "0", "batch_size must be positive.*got 0"),
        ("model.name", "x", "hybrid_rgb"),
        ("model.crop_size", "50", "multiple of 16"),
    ],
)
def test_resolve_config_rejects_invalid_override(key, value, expected_message):
    with pytest.raises(UserError, match=expected_message):
        resolve_config({key: value})


def test_set_option_rejects_key_without_value(tmp_path):
    assert "key=value" in run_command("train", "--set", "seed", "--out", tmp_path, status=2)
