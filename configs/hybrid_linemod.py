"""The hybrid method: one network for LineMOD's 13 objects, with a batch size for multiple accelerators.

    posejax train --config configs/hybrid_linemod.py --data Linemod_preprocessed --out RUN

The baseline is the RGB-D paper's 97.77 at 0.1d.
This config has not been run on the full dataset.
"""


def get_config() -> dict:
    return {
        "model": {"name": "hybrid", "width": 48},
        "batch_size": 256,
        "steps": 10_000,
        "data": {"objects": "1,2,4,5,6,8,9,10,11,12,13,14,15", "stream": True},
    }
