"""The RGB-D paper's Table 3: YCB-Video, trained on real and synthetic frames in DenseFusion's proportions.

    posejax train --config configs/lightfusion_ycbv.py --data YCB_Video_Dataset --out RUN

Evaluate with `--regions stored`. The paper reports an ADD-S AUC of 93.6, and 97.4 under 2 cm.
This config has not been run on the full dataset.
"""


def get_config() -> dict:
    return {
        "base": "lightfusion_linemod.py",
        "steps": 300_000,
        "data": {"objects": "", "splits": ("train", "train_synt"), "weights": (1, 5), "patch_size": 160},
    }
