"""DenseFusion on LineMOD, with the original hyperparameters but a fixed crop size.

    posejax train --config configs/densefusion_linemod.py --data Linemod_preprocessed --out RUN

Evaluate with `--regions stored`. The authors report 94.3 at 0.1d.
This config has not been run on the full dataset.
"""


def get_config() -> dict:
    return {"base": "lightfusion_paper_recipe.py", "model": {"name": "densefusion", "byte_colours": True}}
