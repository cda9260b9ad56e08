"""EPro-PnP with the original training setup: ImageNet weights, batch size 32 and derivative regularization.

    posejax train --config configs/epropnp_imagenet.py --data lm --out RUN

The authors report 93.43 at 0.1d, and 92.66 with `--set model.derivative_weight=0`.
This config has not been run on the full dataset.
"""


def get_config() -> dict:
    return {
        "base": "epropnp_linemod.py",
        "backbone_weights": "timm/resnet34.tv_in1k",
        "model": {"derivative_weight": 0.1},
        "batch_size": 32,
        "steps": 78_000,  # 160 epochs
        "optimiser": {"drops": (50 / 160, 100 / 160, 150 / 160)},
    }
