"""FusionNetV2 on LineMOD's 13 objects, trained from scratch, with EBBs after stages 1 and 2.

    posejax train --config configs/fusionnetv2_linemod.py --data lm --out RUN

The paper reports 90.18 at 0.1d.
Its backgrounds are the VOC2012 dining table images: pass their directory with `--set data.backgrounds=DIR`.
This config has not been run on the full dataset.
"""


def get_config() -> dict:
    return {
        "model": {"name": "fusionnetv2"},
        "steps": 312_000,  # 320 epochs of about 200 real and 1,000 rendered images per object
        "data": {"objects": "1,2,4,5,6,8,9,10,11,12,13,14,15"},
    }
