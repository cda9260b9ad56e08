"""The RGB-D paper's network and refiner for YCB-Video's 21 objects, trained on renders of their meshes alone.

    posejax train --config configs/lightfusion_ycbv_renders.py --mesh ycbv/models --minutes 120 --out RUN

Evaluate with `--regions truth`, and add `--set model.search=true` for the shared refinement.
The paper's ADD-S AUC of 93.6 is for training on real images, and for predicted masks.
For a CPU's budget, the crop is small, half of the renders are upright, and the loss is mostly ADD-S.
On an accelerator, add `--set model.crop_size=120 --set model.shape_weight=0` for the paper's crop and loss.
"""


def get_config() -> dict:
    return {
        "model": {"name": "lightfusion", "crop_size": 32, "shape_weight": 0.7, "segmenter_share": 0.0},
        "optimiser": {"learning_rate": 1.5e-3},
        "augment": {"zoom": 0.1, "shift": 0.05, "roll": 10.0, "colour": 0.2, "occlusion": 0.15},
        "renders": {"up": "z", "upright_share": 0.5},
        "data": {"patch_size": 128},
    }
