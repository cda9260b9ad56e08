"""Conversion of the originals' state dicts to a finished run."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from flax.traverse_util import flatten_dict

from posejax.layers.gde import build_sine_positions
from posejax.pipeline.protocols import Collections
from posejax.runs import checkpoints
from posejax.runs.directory import Run, claim_run_directory, is_run
from posejax.runs.pytorch.state_dicts import convert_state_dict, get_torch_key
from posejax.types import Objects, UserError

StateDict = Mapping[str, np.ndarray]

# Keys that the originals save but that do not affect the pose, or that are constants here. They are optional.
_UNUSED_KEYS = re.compile(
    r"cnn\.model\.module\.classifier\.|trans_head_net\.|backbone\.(ori_pos|eam\d|sobel_[xy]\d)|fc\."
)


def is_sine_table(table: np.ndarray) -> bool:
    """Return whether `table` holds FusionNet's constant positions, which its state dicts store as parameters."""
    expected = build_sine_positions(math.isqrt(len(table)), table.shape[-1])
    return expected.shape == table.shape and np.allclose(table, expected, atol=2e-3)


def convert_network_weights(state_dict: StateDict, template: Collections, source_name: str = "weights") -> Collections:
    """Return one network's collections, shaped as `template`, from the complete `state_dict` of its original."""
    required_keys = set(map(get_torch_key, flatten_dict(dict(template))))
    unused_keys = set(filter(_UNUSED_KEYS.match, state_dict))
    if "backbone.pos_embedding" in state_dict and is_sine_table(state_dict["backbone.pos_embedding"]):
        unused_keys.add("backbone.pos_embedding")
    used_weights = {key: value for key, value in state_dict.items() if key in required_keys or key not in unused_keys}
    return convert_state_dict(used_weights, template, source_name)


def write_imported_run(
    path: Path, config: dict[str, Any], objects: Objects, state_dicts: Mapping[str, tuple[Path, StateDict]]
) -> None:
    """Write a finished run into `path`. `state_dicts` has a file name and its contents for each stage name."""
    run = Run(path, config, objects, steps=dict.fromkeys(state_dicts, 0), fingerprint="imported")
    templates = run.build_model().get_variable_shapes()
    if templates.keys() != state_dicts.keys():
        raise UserError(
            f"{config['model']['name']} takes weights for {' and '.join(templates)}, got {' and '.join(state_dicts)}. "
            "Check --refiner."
        )
    variables = {
        name: convert_network_weights(state_dict, templates[name], str(file))
        for name, (file, state_dict) in state_dicts.items()
    }
    with claim_run_directory(path):
        if is_run(path):
            raise UserError(f"{path} already holds a run. Choose another --out.")
        run.write_metadata()
        with checkpoints.open_checkpoint_writer(path) as manager:
            checkpoints.save_checkpoint(manager, 0, {"variables": variables})
