"""The FusionNetV2 paper's Table 1, row s-3: an EBB after stage 3.

    posejax train --config configs/fusionnetv2_ebb_3.py --data lm --out RUN

The paper reports 80.03 at 0.1d.
This config has not been run on the full dataset.
"""


def get_config() -> dict:
    return {"base": "fusionnetv2_linemod.py", "model": {"ebb_stages": (3,)}}
