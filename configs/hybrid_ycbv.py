"""The hybrid method on YCB-Video, trained on real and synthetic frames.

    posejax train --config configs/hybrid_ycbv.py --data YCB_Video_Dataset --out RUN

The baseline is the RGB-D paper's ADD-S AUC of 93.6.
This config has not been run on the full dataset.
"""


def get_config() -> dict:
    return {
        "base": "hybrid_linemod.py",
        "steps": 100_000,
        "data": {"objects": "", "splits": ("train", "train_synt"), "weights": (1, 1)},
    }
