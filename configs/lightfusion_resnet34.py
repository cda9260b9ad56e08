"""The RGB-D paper's Table 5, with ResNet-34 as the color backbone.

    posejax train --config configs/lightfusion_resnet34.py --data Linemod_preprocessed --out RUN

The paper reports 97.8 at 0.1d.
This config has not been run on the full dataset.
"""


def get_config() -> dict:
    return {"base": "lightfusion_linemod.py", "model": {"backbone": "resnet34"}, "optimiser": {"learning_rate": 3e-4}}
