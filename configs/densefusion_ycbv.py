"""DenseFusion on YCB-Video, with the original hyperparameters but a fixed crop size.

    posejax train --config configs/densefusion_ycbv.py --data YCB_Video_Dataset --out RUN

Evaluate with `--regions stored`. The authors report an ADD-S AUC of 93.1.
This config has not been run on the full dataset.
"""


def get_config() -> dict:
    return {
        "base": "densefusion_linemod.py",
        "model": {"points": 1000},
        "steps": 1_000_000,
        "data": {"objects": "", "splits": ("train", "train_synt"), "weights": (1, 5), "patch_size": 160},
    }
