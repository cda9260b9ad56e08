"""The accuracy of tracking on rendered sequences, and on real frames from perturbed poses.

Run `python -m benchmarks.tracking rendered RUN` or `python -m benchmarks.tracking real RUN --data DIR`.
"""

import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, cycle, islice
from pathlib import Path

import click
import jax
import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

import posejax
from benchmarks import rendered_sequences
from benchmarks.bins import compute_errors
from benchmarks.harness import Case
from benchmarks.rendered_sequences import INTRINSICS, MAX_ROTATION, MAX_TRANSLATION, RenderedFrame
from data_pipelines.demo_objects import create_demo_objects
from data_pipelines.layouts import open_dataset
from posejax import methods
from posejax.config.overrides import resolve_config
from posejax.evaluation.protocols import compute_exact_auc
from posejax.geometry.meshes import compute_bounds
from posejax.pipeline.estimator import Estimator
from posejax.runs.process import speed_up
from posejax.types import ObjectModel, Pose

_MIN_VISIBLE_FRACTION = 0.1  # as for BOP's targets
_MAX_MSSD = 0.1  # in diameters


def _compute_add_s(tree: KDTree, pose: Pose, expected: Pose) -> float:
    """Return ADD-S from about 500 vertices to all those in `tree`."""
    rotation, translation = pose.invert().compose(expected)
    return tree.query(tree.data[:: len(tree.data) // 500 + 1] @ rotation.T + translation)[0].mean()


def _count_recovery_frames(visible_fractions: np.ndarray, is_correct: np.ndarray) -> float:
    """Return the frames from the first visible one after the last full occlusion to the first correct one."""
    if visible_fractions.all():
        return np.nan
    start = np.flatnonzero(visible_fractions == 0)[-1]
    start += np.argmax(visible_fractions[start:] >= _MIN_VISIBLE_FRACTION)
    return np.argmax(is_correct[start:]) if is_correct[start:].any() else np.inf


def evaluate_sequence(
    estimator: Estimator, object_ids: Sequence[int], frames: Sequence[RenderedFrame], detection_interval: int
) -> tuple[list[dict], list[float]]:
    """Track from the true poses of the first frame. Return each object's errors, and the CPU seconds of each frame."""
    tracker, results, seconds = estimator.create_tracker(object_ids, detection_interval=detection_interval), [], []
    arguments = {"objects": object_ids, "initial_poses": list(map(Pose.from_matrix, frames[0].poses))}
    for frame in frames:
        depth, start_time = frame.depth / np.float32(1000), time.process_time()
        results.append({x.track_id: x for x in tracker.update(frame.rgb, INTRINSICS, depth, **arguments)})
        seconds.append(time.process_time() - start_time)
        arguments = {}
    rows = []
    for index, model in enumerate(map(estimator.objects.get, object_ids)):
        # Only the first track id counts, so a change of id is an error.
        pairs = [(tracks[index + 1], Pose.from_matrix(frame.poses[index])) for tracks, frame in zip(results, frames)]
        tree, fractions = KDTree(model.scoring_mesh.vertices), np.array([x.visible_fractions[index] for x in frames])
        mssd = np.array([compute_errors(model, [track], [expected])[0, 0] for track, expected in pairs])
        statuses = np.array([track.status for track, _ in pairs])
        row = {
            "add_s": np.array([_compute_add_s(tree, track.pose, expected) for track, expected in pairs]),
            "mssd": mssd,
            "status": statuses,
            "visible_fraction": fractions,
            "recovery": [_count_recovery_frames(fractions, (mssd < _MAX_MSSD) & (statuses != "lost"))],
            "extra_tracks": [len({k for x in results for k, v in x.items() if v.object_id == model.id}) - 1],
        }
        rows.append(row)
    return rows, seconds


def format_summary(rows: Sequence[dict]) -> str:
    """Return the metrics of the objects in `rows` of `evaluate_sequence`."""
    add_s, mssd, statuses, fractions, recoveries, extra_tracks = (np.concatenate([x[k] for x in rows]) for k in rows[0])
    is_visible, recoveries = fractions >= _MIN_VISIBLE_FRACTION, recoveries[~np.isnan(recoveries)]
    return (
        f"ADD-S AUC {100 * compute_exact_auc(np.where(statuses == 'lost', np.inf, add_s)[is_visible]):.1f} where "
        f"visible, {100 * compute_exact_auc(add_s):.1f} on all frames. Correct: "
        f"{np.mean((mssd < _MAX_MSSD)[is_visible]):.1%} of visible, "
        f"{np.mean(mssd[statuses == 'tracked'] < _MAX_MSSD):.1%} of tracked. "
        f"Frames to recover: {' '.join(f'{x:g}' for x in recoveries)}. Extra tracks: {extra_tracks.sum()}."
    )


def perturb_pose(model: ObjectModel, pose: Pose, rng: np.random.Generator) -> Pose:
    """Move the center of `model` by `MAX_TRANSLATION`, and rotate it by `MAX_ROTATION`, in random directions."""
    center, (direction, axis) = compute_bounds(model.mesh).mean(axis=0), Rotation.random(2, rng=rng).as_matrix()[:, 0]
    rotation = Rotation.from_rotvec(MAX_ROTATION * axis).as_matrix() @ pose.rotation
    return Pose(rotation, pose.translation + MAX_TRANSLATION * direction + (pose.rotation - rotation) @ center)


def build_step_case() -> Case:
    """Build the case that tracks one object in 640 x 480 frames, against a search in its box in each frame."""
    objects, config = {1: create_demo_objects()[1]}, resolve_config({"model.name": "hybrid", "model.search": True})
    model = methods.build_model(config.model, 1)
    estimator = Estimator(model.pipeline, jax.jit(model.initialize_variables)(jax.random.key(0, impl="rbg")), objects)
    frames = list(islice(rendered_sequences.render_sequence([objects[1]], 300, seed=0), 10))
    inputs = [(frame.rgb, INTRINSICS, frame.depth / np.float32(1000)) for frame in frames]
    tracker, stream = estimator.create_tracker(detection_interval=0), cycle(inputs[1:] + inputs[-2::-1])
    (track,) = tracker.update(*inputs[0], initial_poses=[Pose.from_matrix(frames[0].poses[0])])
    return Case(
        lambda: tracker.update(*next(stream)),
        lambda: estimator.predict(*inputs[0], [track.box]),
        "hybrid with the search",
    )


@click.group(help=__doc__)
def main() -> None:
    speed_up()


@main.command("rendered")
@click.argument("run")
@click.option("--sequence", "indices", type=int, multiple=True, help="Default: those that show each object once.")
@click.option("--cache", type=click.Path(exists=True, path_type=Path), help="A directory that keeps the sequences.")
@click.option("--detection-interval", default=300, show_default=True, help="0 tracks without the detector.")
def evaluate_rendered(run: str, indices: Sequence[int], cache: Path | None, detection_interval: int) -> None:
    """Track the objects of RUN, three at a time, through 300 frames with a passing occluder."""
    estimator, all_rows, seconds = posejax.load(run), [], []
    for index in indices or range(rendered_sequences.count_sequences(estimator.objects)):
        with tempfile.TemporaryDirectory() as directory:
            object_ids, frames = rendered_sequences.load_sequence(cache or Path(directory), estimator.objects, index)
        rows, frame_seconds = evaluate_sequence(estimator, object_ids, frames, detection_interval)
        all_rows += rows
        seconds += [x / len(object_ids) for x in frame_seconds[1:]]
        click.echo(f"Sequence {index}, objects {object_ids}: {format_summary(rows)}")
    click.echo(f"All: {format_summary(all_rows)}")
    click.echo(
        f"CPU ms per object and frame: median {1000 * np.median(seconds):.1f}, mean {1000 * np.mean(seconds):.1f}."
    )


@main.command("real")
@click.argument("run")
@click.option("--data", required=True, help="A data set with depth and poses.")
@click.option("--scene", "scene_ids", type=int, multiple=True, help="Default: all.")
def evaluate_real(run: str, data: str, scene_ids: Sequence[int]) -> None:
    """Give a new tracker each frame of --data once, with perturbed poses and without the detector."""
    estimator, is_correct = posejax.load(run), defaultdict(list)
    for frame in open_dataset(data).frames:
        if scene_ids and frame.scene_id not in scene_ids:
            continue
        rng, instances = np.random.default_rng(frame.key), [x for x in frame.instances if x.is_target]
        poses = [perturb_pose(estimator.objects[x.object_id], x.pose, rng) for x in instances]
        tracks = estimator.create_tracker(detection_interval=0).update(
            frame.read_rgb(),
            frame.intrinsics,
            frame.read_depth(),
            objects=[x.object_id for x in instances],
            initial_poses=poses,
        )
        for instance in instances:
            found_tracks = [x for x in tracks if x.object_id == instance.object_id and x.status != "lost"]
            errors = compute_errors(estimator.objects[instance.object_id], found_tracks, [instance.pose])
            is_correct[frame.scene_id].append(errors.min(initial=np.inf) < _MAX_MSSD)
    groups = {f"Scene {key}": values for key, values in is_correct.items()} | {"All": list(chain(*is_correct.values()))}
    for name, values in groups.items():
        click.echo(
            f"{name}: {sum(values)} of {len(values)} ({np.mean(values):.1%}) have MSSD under {_MAX_MSSD} diameters."
        )


if __name__ == "__main__":
    main()
