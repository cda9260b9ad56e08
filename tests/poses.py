"""A pose error in NumPy, which is independent of the scorer."""

import numpy as np


def compute_max_distance(model, pose, expected_pose):
    """Return the largest displacement of a vertex of `model`, in diameters."""
    offsets = (
        model.mesh.vertices @ (pose.rotation - expected_pose.rotation).T + pose.translation - expected_pose.translation
    )
    return np.linalg.norm(offsets, axis=1).max() / model.diameter
