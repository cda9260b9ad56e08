"""The RGB-D paper's Table 6, with 0 regions. lightfusion_linemod.py uses 16.

    posejax train --config configs/lightfusion_regions_0.py --data Linemod_preprocessed --out RUN

The paper reports 95.2 at 0.1d.
This config has not been run on the full dataset.
"""


def get_config() -> dict:
    return {"base": "lightfusion_linemod.py", "model": {"regions": 0}}
