"""The RGB-D paper's Table 2: trained on LineMOD, for the eight objects of Occlusion LineMOD.

    posejax train --config configs/lightfusion_occlusion.py --data Linemod_preprocessed --out RUN

Evaluate with `--split occlusion`, or on BOP's lmo. The paper reports 86.61 at 0.1d, without specifying its
training frames or its masks. This config trains on no Occlusion LineMOD frames, so expect lower accuracy.
This config has not been run on the full dataset.
"""


def get_config() -> dict:
    return {
        "base": "lightfusion_linemod.py",
        "data": {"objects": "1,5,6,8,9,10,11,12"},
        "augment": {"depth_holes": 0.5},
    }
