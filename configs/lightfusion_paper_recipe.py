"""The RGB-D paper's Table 1, with the paper's hyperparameters, which are DenseFusion's.

    posejax train --config configs/lightfusion_paper_recipe.py --data Linemod_preprocessed --out RUN

The paper reports 97.77 at 0.1d. The original decays the learning rate and starts refiner training when the test
error crosses fixed thresholds. This config schedules both at fixed steps, so that test data does not affect training.
This config has not been run on the full dataset.
"""


def get_config() -> dict:
    return {
        "base": "lightfusion_linemod.py",
        "model": {"centred": False, "quaternions": True, "dropout": True, "refiner_noise": 0.0, "refiner_share": 0.5},
        "batch_size": 8,
        "steps": 160_000,
        "optimiser": {
            "learning_rate": 1e-4,
            "scaling": "none",
            "weight_decay": 0.0,
            "clip_norm": 0.0,
            "warmup": 0.0,
            "schedule": "steps",
            "drops": (0.5,),
            "drop_factor": 0.3,
        },
        "augment": {
            "colour": 0.2,
            "hue": 0.05,
            "zoom": 0.0,
            "shift": 0.0,
            "roll": 0.0,
            "depth_noise": 0.0,
            "depth_holes": 0.0,
        },
    }
