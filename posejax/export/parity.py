"""The comparison of a converted function with posejax, on crops that are rendered from the run's meshes."""

import time
from collections.abc import Callable, Mapping
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from posejax.export.crop_function import get_crop_inputs
from posejax.geometry.cameras import compute_mask_box, project_with_depths
from posejax.geometry.meshes import compute_bounds, sample_surface_colors, sample_surface_points
from posejax.inputs.patches import Window, extract_patch
from posejax.pipeline.estimator import Estimator
from posejax.types import ObjectModel, Patch, Pose, Prediction

TOLERANCES = {"mm": 0.5, "degrees": 0.1, "score": 0.01, "relative covariance": 0.05}
_MIN_CROP_COUNT, _MAX_CROP_COUNT, _MIN_MATCH_COUNT = 8, 128, 4
_ATTEMPT_COUNT = 6
_PERTURBATION = 2e-7  # of the focal lengths, per attempt: about two rounding errors of float32
_DISTANCE = 6.0  # in diameters

CropFunction = Callable[[Mapping[str, Any]], Mapping[str, np.ndarray]]


class ParityError(Exception):
    """A converted function differs from posejax."""


class ParityReport(NamedTuple):
    """The result of a check that passed."""

    crop_count: int
    match_count: int  # On the other crops, posejax has no pose, or none that is stable.
    max_errors: dict[str, float]  # of the matches, by the keys of `TOLERANCES`
    median_seconds: float  # per call


def render_crop(model: ObjectModel, size: int, margin: float, seed: int) -> Patch:
    """Return a patch of `model` at a random rotation in front of a wall, drawn as points so that nothing compiles."""
    rng, mesh = np.random.default_rng(seed), model.mesh
    rotation, distance = Rotation.random(rng=rng).as_matrix(), _DISTANCE * model.diameter
    pose = Pose(rotation, [0, 0, distance] - rotation @ compute_bounds(mesh).mean(axis=0))
    focal_length, center = _DISTANCE * size / margin, size / 2 + rng.uniform(-1, 1, 2)
    intrinsics = np.array([[focal_length, 0, center[0]], [0, focal_length, center[1]], [0, 0, 1]])
    points = sample_surface_points(mesh, 8 * size**2)
    colors = sample_surface_colors(mesh, len(points)) if len(mesh.faces) else np.full(points.shape, 0.5)
    pixels, point_depths = project_with_depths(intrinsics, pose, points)
    order = np.argsort(-point_depths)  # The nearest point of a pixel is written last.
    indices = tuple(np.clip(np.rint(pixels[order]).astype(int), 0, size - 1).T[::-1])
    rgb, mask = rng.uniform(0.3, 0.5, (size, size, 3)), np.zeros((size, size), bool)
    depth = np.full(mask.shape, distance + model.diameter)
    rgb[indices], depth[indices], mask[indices] = colors[order], point_depths[order], True
    depth += rng.normal(0, 0.003 * model.diameter, depth.shape)
    window, rgb = Window(0, 0, size, size), (255 * rgb).astype(np.uint8)
    return extract_patch(window, rgb, depth, mask, intrinsics, compute_mask_box(mask), model.id)


def _compute_errors(actual: Prediction, expected: Prediction) -> dict[str, float]:
    """Return the differences by the keys of `TOLERANCES`. They are infinite if only one has a pose."""
    if actual.pose is None or expected.pose is None:
        return dict.fromkeys(TOLERANCES, 0.0 if actual.pose is expected.pose else np.inf)
    chord = np.linalg.norm(actual.pose.rotation - expected.pose.rotation) / np.sqrt(8)
    millimeters = 1000 * np.linalg.norm(actual.pose.translation - expected.pose.translation)
    covariance_error = 0.0
    if expected.covariance is not None:
        covariance_error = np.linalg.norm(actual.covariance - expected.covariance) / np.linalg.norm(expected.covariance)
    errors = millimeters, np.degrees(2 * np.arcsin(min(chord, 1))), abs(actual.score - expected.score), covariance_error
    return dict(zip(TOLERANCES, map(float, errors)))


def _is_within_tolerances(errors: Mapping[str, float]) -> bool:
    return all(errors[name] <= tolerance for name, tolerance in TOLERANCES.items())


def _format_errors(errors: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {error:.2g}" for name, error in errors.items())


def check_parity(estimator: Estimator, function: CropFunction) -> ParityReport:
    """Raise `ParityError` unless `function` matches `estimator` on crops of every object.

    Rounding can change a discrete choice, such as a nearest pixel or the best hypothesis, and thereby the pose. A crop
    that differs is therefore repeated with perturbed focal lengths, which removes that difference but no systematic
    one. If no attempt matches, it is an error unless the perturbations also change the pose of `estimator`.
    """
    spec, call_seconds = estimator.pipeline.input_spec, []
    assert spec.patch_spec is not None

    def run_function(patch: Patch) -> Prediction:
        start_time = time.perf_counter()
        outputs = function(get_crop_inputs(patch))
        call_seconds.append(time.perf_counter() - start_time)
        pose = Pose(outputs["rotation"], outputs["translation"]) if outputs["found"] else None
        return Prediction(int(patch.object_id), pose, float(outputs["score"]), outputs.get("covariance"))

    def compare_crop(patch: Patch) -> dict[str, float] | None:
        predictions = []
        for attempt in range(_ATTEMPT_COUNT):
            scales = np.diag([attempt, -attempt, 0]) * _PERTURBATION + 1
            perturbed_patch = patch._replace(intrinsics=np.float32(patch.intrinsics * scales))
            predictions += estimator.estimate_poses([perturbed_patch], use_batches=False)
            if _is_within_tolerances(errors := _compute_errors(run_function(perturbed_patch), predictions[-1])):
                return errors if predictions[-1].pose else None
        if all(_is_within_tolerances(_compute_errors(prediction, predictions[0])) for prediction in predictions):
            raise ParityError(
                f"it differs from posejax on a crop of object {patch.object_id}: {_format_errors(errors)} "
                f"(tolerances: {_format_errors(TOLERANCES)})"
            )
        return None

    # A network that was trained on real images may find no pose in many renderings, so more are added as needed.
    min_crop_count, matches = max(_MIN_CROP_COUNT, len(estimator.objects)), []
    for crop_count, model in enumerate(cycle(estimator.objects.values()), 1):
        patch = render_crop(model, *spec.patch_spec, seed=crop_count - 1)
        if errors := compare_crop(patch._replace(mask=patch.mask & (spec.needs_mask or crop_count % 2 == 0))):
            matches.append(errors)
        if crop_count >= min_crop_count and len(matches) >= _MIN_MATCH_COUNT:
            break
        if crop_count >= max(min_crop_count, _MAX_CROP_COUNT):
            raise ParityError(f"posejax has a stable pose on only {len(matches)} of {crop_count} rendered crops")
    max_errors = {name: max(errors[name] for errors in matches) for name in TOLERANCES}
    return ParityReport(crop_count, len(matches), max_errors, float(np.median(call_seconds)))
