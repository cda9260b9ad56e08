"""EPro-PnP trained from scratch, as in the FusionNetV2 paper's Table 1.

    posejax train --config configs/epropnp_linemod.py --data lm --out RUN

The paper reports 73.78 at 0.1d.
This config has not been run on the full dataset.
"""


def get_config() -> dict:
    return {"base": "fusionnetv2_linemod.py", "model": {"name": "epropnp"}}
