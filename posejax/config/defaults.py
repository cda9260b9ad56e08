"""The defaults that all methods share. The keys are stored in `run.json`."""

import dataclasses
from typing import Any

from posejax.inputs.augment import Augmentation
from posejax.methods.segmenter.component import DEFAULT_BUDGET_FRACTION
from posejax.types import PATCH_MARGIN, PATCH_SIZE

COMMON_DEFAULTS: dict[str, Any] = {
    "seed": 0,
    "steps": 5000,
    "minutes": 0.0,  # If positive, it determines the step count.
    "batch_size": 16,  # over all devices and hosts
    "accumulate": 1,  # the number of microbatches per step, to save memory
    "norm_batch_size": 0,  # the examples that share batch norm's statistics. 0 selects the whole microbatch.
    "parallel": "jit",
    "init_from": "",  # a run whose weights initialize this one
    "backbone_weights": "",  # a file or a Hugging Face repository with initial weights
    "optimiser": {
        "name": "adamw",
        "learning_rate": 6e-3,  # at a batch size of 16
        "scaling": "sqrt",  # of the learning rate and the warmup with the batch size
        "weight_decay": 0.05,
        "clip_norm": 1.0,  # 0 disables clipping.
        "warmup": 0.03,  # fraction of a stage
        "schedule": "cosine",
        "drops": (),  # for the "steps" schedule: the fractions of a stage at which the learning rate drops
        "drop_factor": 0.1,
    },
    "augment": dataclasses.asdict(Augmentation()),
    "renders": {
        "share": 0.0,  # fraction of each batch
        "reuse": 4,  # the number of batches that each render appears in
        "neighbors": 0,  # the number of other objects that touch a rendered one
        "appearance": 0.0,  # the strength of random materials, reflections and cast shadows, up to 1
        "all_views": False,  # With a data set, whether to sample viewpoints as for meshes, instead of around its own.
        "up": "",  # for objects that stand upright: their axis that points up, such as "z". Default: any orientation.
        "upright_share": 1.0,  # with `up`: the fraction of renders that are upright. The others have any orientation.
    },
    "data": {
        "splits": (),  # Default: the directory's training split.
        "weights": (),  # of the splits. Default: their sizes.
        "objects": "",
        "backgrounds": "",  # a directory of photographs. Default: generated textures.
        "holdout": 0.05,  # the fraction of frames for validation
        "stream": False,  # Data that exceeds memory is always streamed.
        "patch_size": PATCH_SIZE,
        "patch_margin": PATCH_MARGIN,
    },
    "log": {"points": 100, "evaluations": 10, "checkpoint_seconds": 60.0, "block_steps": 0, "profile": False},
}

MESH_ONLY_DEFAULTS = {"steps": 20_000, "renders.share": 1.0, "model.segmenter_share": DEFAULT_BUDGET_FRACTION}
