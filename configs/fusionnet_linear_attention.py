"""The FusionNetV2 paper's Table 4: fusionnet with linear attention.

    posejax train --config configs/fusionnet_linear_attention.py --data lm --out RUN

The paper reports 81.05 at 0.1d. Its code for this variant is not published.
This config has not been run on the full dataset.
"""


def get_config() -> dict:
    return {"base": "fusionnet_linemod.py", "model": {"linear_attention": True}}
