"""`hybrid_rgb` for Occlusion LineMOD's eight objects, trained on renders of their meshes alone.

    posejax train --config configs/hybrid_rgb_occlusion_renders.py --mesh lmo/models --minutes 120 --out RUN

With `eval --detections`, expect a mean ADD(-S) of about 50.
LineMOD's objects stand upright on a table, so the renders show them from above,
and the poses in an image share a plane. To estimate each on its own, add `--set model.support_axis=` to `eval`.
DINOv2 (88 MB) and ResNet-18 (47 MB) are downloaded from Hugging Face.
"""


def get_config() -> dict:
    return {
        "model": {
            "name": "hybrid_rgb",
            "encoder": "facebook/dinov2-small",
            "refiner_backbone": "resnet18",
            "refiner_noise": 1.8,
            "refiner_steps": 6,
            "support_axis": "z",
            "segmenter_share": 0.0,
        },
        "backbone_weights": "timm/resnet18.a1_in1k",
        "optimiser": {"learning_rate": 3e-3},
        "augment": {"roll": 25.0, "occlusion": 0.3, "background": 0.0, "colour": 0.2, "shading": 0.15, "blur": 0.4},
        "renders": {"up": "z", "neighbors": 2, "appearance": 1.0},
    }
