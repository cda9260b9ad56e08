"""The RGB-D paper's Table 1: one network for LineMOD's 13 objects, with posejax's default hyperparameters.

    posejax train --config configs/lightfusion_linemod.py --data Linemod_preprocessed --out RUN

Evaluate with `--regions stored`. The paper reports 97.77 at 0.1d.
This config has not been run on the full dataset.
"""


def get_config() -> dict:
    return {
        "model": {"name": "lightfusion", "crop_size": 120},
        "batch_size": 64,
        "steps": 60_000,
        "data": {"objects": "1,2,4,5,6,8,9,10,11,12,13,14,15", "stream": True},
    }
