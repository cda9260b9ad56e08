"""A reduced FusionNetV2 for training on a CPU with the Monte Carlo loss.

    posejax train --config configs/fusionnetv2_small.py --data lm --objects cat --minutes 45 --out RUN

docs/methods.md lists its metrics on the cat object, with and without EBBs (`--set model.ebb_stages=`).
"""


def get_config() -> dict:
    return {
        "model": {
            "name": "fusionnetv2",
            "crop_size": 96,
            "crop_margin": 1.25,
            "facing": True,
            "widths": (16, 24, 48, 96, 160),
            "blocks": (1, 1, 2, 1),
            "kernels": (3, 3, 3, 3),
            "groups": 1,
            "ebb_width": 16,
            "encoder_layers": 1,
            "encoder_width": 64,
            "head_widths": (96, 48, 24),
            "softmax": True,
            "points": 192,
            "samples": 64,
            "monte_carlo_weight": 0.05,
            "derivative_weight": 0.1,
            "dropout": False,
        },
        "optimiser": {
            "name": "muon",
            "learning_rate": 7e-3,
            "weight_decay": 0.05,
            "clip_norm": 1.0,
            "warmup": 0.03,
            "schedule": "cosine",
        },
        "augment": {"zoom": 0.12, "shift": 0.08, "roll": 30.0, "colour": 0.3, "hue": 0.03, "background": 0.3},
        "renders": {"share": 0.5, "reuse": 8},
    }
