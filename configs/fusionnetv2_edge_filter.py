"""The FusionNetV2 paper's Section 6.4: pose estimation from only the correspondences on image edges.

    posejax train --config configs/fusionnetv2_edge_filter.py --data lm --out RUN

The paper reports lower accuracy for every object, without numeric results, and does not specify its edge detector.
The filter does not affect training, so `posejax eval RUN --set model.edge_threshold=0.03` applies it to any run.
This config has not been run on the full dataset.
"""


def get_config() -> dict:
    return {"base": "fusionnetv2_linemod.py", "model": {"edge_threshold": 0.03}}
