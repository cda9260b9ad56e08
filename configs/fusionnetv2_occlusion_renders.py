"""The reduced FusionNetV2 for Occlusion LineMOD's eight objects, trained on renders of their meshes alone.

    posejax train --config configs/fusionnetv2_occlusion_renders.py --mesh lmo/models --minutes 120 --out RUN

Evaluate with `--detections`. The network is not told which object a box shows, and does not model symmetry.
"""


def get_config() -> dict:
    return {
        "base": "fusionnetv2_small.py",
        "model": {"segmenter_share": 0.0},
        "augment": {"roll": 20.0, "occlusion": 0.3, "occluder_size": 0.6, "blur": 0.5},
        "renders": {"share": 1.0, "up": "z"},
    }
