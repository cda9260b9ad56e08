"""The FusionNetV2 paper's Table 4: fusionnetv2 with fast feed-forward layers.

    posejax train --config configs/fusionnetv2_fast_feed_forward.py --data lm --out RUN

The paper reports 82.58 at 0.1d. Its code for this variant is not published.
This config has not been run on the full dataset.
"""


def get_config() -> dict:
    return {"base": "fusionnetv2_linemod.py", "model": {"fast_feed_forward": True}}
