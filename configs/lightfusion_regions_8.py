"""The RGB-D paper's Table 6, with 8 regions. lightfusion_linemod.py uses 16.

    posejax train --config configs/lightfusion_regions_8.py --data Linemod_preprocessed --out RUN

The paper reports 97.3 at 0.1d.
This config has not been run on the full dataset.
"""


def get_config() -> dict:
    return {"base": "lightfusion_linemod.py", "model": {"regions": 8}}
