"""Tests of tracking on rendered frames. The pipeline and the detector are mocks that return the true poses."""

import json
import signal
from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from benchmarks.bins import compute_errors
from data_pipelines.demo_objects import create_demo_objects
from data_pipelines.io.videos import VideoFile
from posejax import track_files
from posejax.api import tracking
from posejax.geometry import render_mesh
from posejax.geometry.cameras import compute_bounding_box, project_on_host
from posejax.geometry.depth_rendering import cast_to_float32
from posejax.pipeline.composition import InputSpec, Pipeline
from posejax.pipeline.estimator import Estimator
from posejax.tracking.tracker import Tracker
from posejax.tracking.tracks import create_track
from posejax.types import PatchSpec, Pose, Prediction, UserError
from tests.commands import run_command
from tests.test_video_files import write_images, write_lossless_video

SHAPE, INTRINSICS = (240, 320), np.array([[300.0, 0, 159.5], [0, 300, 119.5], [0, 0, 1]])
DUCK, SPOOL = 1, 3
OBJECTS = {key: model for key, model in create_demo_objects().items() if key in (DUCK, SPOOL)}


def create_pose(x, y=0.0, degrees=0.0):
    return Pose(Rotation.from_euler("zxy", [30, 110, degrees], degrees=True).as_matrix(), np.array([x, y, 0.6]))


def render_frame(instances, is_occluded=False):
    """Return the arguments of `Tracker.update` for `instances`, which are pairs of an object id and a pose."""
    color, depth = np.full((*SHAPE, 3), 0.2), np.full(SHAPE, 0.3 if is_occluded else 1.0)
    for object_id, pose in instances:
        mesh = OBJECTS[object_id].mesh
        vertices, *arguments = cast_to_float32((mesh.vertices, mesh.colors, pose, INTRINSICS))
        rendering = render_mesh(vertices, mesh.faces, *arguments, SHAPE)
        is_nearest = np.asarray(rendering.mask) & (np.asarray(rendering.depth) < depth)
        color[is_nearest], depth[is_nearest] = (
            np.asarray(rendering.color)[is_nearest],
            np.asarray(rendering.depth)[is_nearest],
        )
    return np.uint8(255 * color), INTRINSICS, depth


class MockEstimator(Estimator):
    """Finds those of `instances` whose centers are in a region, or all in a whole image."""

    instances = ()

    def estimate_poses(self, patches, use_batches=True):
        (patch,) = patches
        for object_id, pose in self.instances:
            offsets = project_on_host(patch.intrinsics, pose, np.zeros((1, 3)))[0] - patch.box[:2]
            if object_id == patch.object_id and (offsets > 0).all() and (offsets < patch.box[2:]).all():
                return [Prediction(object_id, pose, 0.9)]
        return [Prediction(int(patch.object_id), None, 0.0)]

    def predict_frame(self, frame, boxes=None, masks=None, objects=None):
        return [Prediction(object_id, pose, 0.9) for object_id, pose in self.instances if object_id in objects]


@pytest.fixture(scope="module")
def shared_estimator():
    return MockEstimator(Pipeline(InputSpec(PatchSpec(128, 1.6), True, False, True), None), {}, OBJECTS)


@pytest.fixture
def estimator(shared_estimator, monkeypatch):
    monkeypatch.setattr(shared_estimator, "instances", ())
    return shared_estimator


@pytest.fixture
def detecting_estimator(estimator, monkeypatch):
    monkeypatch.setattr(estimator, "pipeline", replace(estimator.pipeline, detector=object()))
    return estimator


def update_tracker(tracker, estimator, instances, is_occluded=False):
    estimator.instances = () if is_occluded else instances
    return tracker.update(*render_frame(instances, is_occluded))


def assert_tracked(tracks, instances):
    assert [(x.track_id, x.object_id, x.status) for x in tracks] == [
        (index + 1, object_id, "tracked") for index, (object_id, _) in enumerate(instances)
    ]
    for track, (object_id, pose) in zip(tracks, instances):
        assert compute_errors(OBJECTS[object_id], [track], [pose]) < 0.05


@pytest.mark.slow
def test_update_follows_two_instances_without_the_pipeline(estimator):
    tracker = estimator.create_tracker()
    for index in range(8):
        instances = [(DUCK, create_pose(0.019 * index - 0.07, y, 8 * index)) for y in (-0.08, 0.08)]
        arguments = {} if index else {"objects": ["duck"] * 2, "initial_poses": [pose for _, pose in instances]}
        assert_tracked(tracks := tracker.update(*render_frame(instances), **arguments), instances)
    expected_box = compute_bounding_box(project_on_host(INTRINSICS, instances[0][1], OBJECTS[DUCK].mesh.vertices))
    np.testing.assert_allclose(tracks[0].box, expected_box, atol=4)


@pytest.mark.slow
def test_update_recovers_near_the_last_pose_without_a_detector(estimator):
    tracker, moved = estimator.create_tracker(max_lost_frames=2), [(DUCK, create_pose(0.12, 0.03, 90))]
    tracker.update(*render_frame([(DUCK, create_pose(0))]), objects=[DUCK], initial_poses=[create_pose(0)])
    for _ in range(6):
        (track,) = update_tracker(tracker, estimator, moved, is_occluded=True)
        assert (track.status, track.score, track.covariance) == ("lost", 0, None)
    assert_tracked([update_tracker(tracker, estimator, moved) for _ in range(5)][-1], moved)


@pytest.mark.slow
def test_update_detects_new_instances_keeps_ids_and_deletes_lost_tracks(detecting_estimator):
    tracker = detecting_estimator.create_tracker(detection_interval=2, max_lost_frames=3)
    first, second = (DUCK, create_pose(-0.15)), (DUCK, create_pose(0.15))
    for instances, expected in (([first], [first]), ([second, first], [first]), ([second, first], [first, second])):
        assert_tracked(update_tracker(tracker, detecting_estimator, instances), expected)
    update_tracker(tracker, detecting_estimator, [], is_occluded=True)
    first, second = (DUCK, create_pose(-0.15, 0.1, 120)), (DUCK, create_pose(0.15, -0.1, 200))
    assert_tracked(update_tracker(tracker, detecting_estimator, [second, first]), [first, second])
    assert [len(update_tracker(tracker, detecting_estimator, [first])) for _ in range(4)] == [2, 2, 2, 1]


@pytest.mark.slow
@pytest.mark.parametrize(("objects", "expected_count"), [(["duck", "spool"], 2), (None, 1)])
def test_update_detects_only_named_objects_between_intervals(detecting_estimator, objects, expected_count):
    tracker, instances = detecting_estimator.create_tracker(objects), [(DUCK, create_pose(-0.15))]
    update_tracker(tracker, detecting_estimator, instances)
    detecting_estimator.instances = [*instances, (SPOOL, create_pose(0.15))]
    frame = render_frame(detecting_estimator.instances)
    assert [len(tracker.update(*frame)) for _ in range(30)] == [1] * 29 + [expected_count]


@pytest.mark.slow
def test_update_continues_symmetric_pose_after_detection_of_an_equivalent_one(detecting_estimator):
    tracker, pose = detecting_estimator.create_tracker(detection_interval=1), create_pose(0)
    (before,) = update_tracker(tracker, detecting_estimator, [(SPOOL, pose)])
    update_tracker(tracker, detecting_estimator, [], is_occluded=True)
    rotation = Rotation.from_rotvec(2 * OBJECTS[SPOOL].continuous_symmetries[0, 0]).as_matrix()
    instances = [(SPOOL, Pose(pose.rotation @ rotation, np.array([0.11, 0, 0.6])))]
    assert_tracked(tracks := update_tracker(tracker, detecting_estimator, instances), instances)
    assert Rotation.from_matrix(tracks[0].pose.rotation @ before.pose.rotation.T).magnitude() < np.deg2rad(3)


@pytest.fixture
def recording(tmp_path, estimator, monkeypatch):
    """Return the options of `posejax track` for five frames in which the duck moves by 10 mm each."""
    monkeypatch.setattr(tracking, "load", lambda *_: estimator)
    colors, _, depths = zip(*(render_frame([(DUCK, create_pose(0.01 * index))]) for index in range(5)))
    (tmp_path / "camera.json").write_text(json.dumps({"K": INTRINSICS.tolist()}))
    rotation = " ".join(map(str, create_pose(0).rotation.ravel()))
    (tmp_path / "poses.csv").write_text(f"0,0,1,1,{rotation},5 0 600,-1\n0,5,1,1,{rotation},99 0 600,-1\n")
    return {
        "rgb": write_images(tmp_path / "rgb", colors),
        "depth": write_lossless_video(tmp_path / "depth.mkv", np.uint16(np.rint(1000 * np.array(depths)))),
        "camera": tmp_path / "camera.json",
        "initial_poses": tmp_path / "poses.csv",
    }


def run_track_command(recording, directory, status):
    options = [f"--{name.replace('_', '-')}={value}" for name, value in recording.items()]
    return run_command("track", directory.parent, *options, "--out", directory, status=status)


def read_entries(directory):
    return list(map(json.loads, (directory / "tracks.jsonl").read_text().splitlines()))


@pytest.mark.slow
def test_track_command_skips_bad_frame_and_keeps_output_after_bad_input(recording, tmp_path):
    (recording["rgb"] / "10.png").write_bytes(b"damaged")
    output = tmp_path / "out"
    assert "Failed frames: 1" in run_track_command(recording, output, status=2)
    entries = read_entries(output)
    assert "10.png" in entries[2]["error"] and VideoFile(output / "overlay.mp4").frame_count == 5
    translations = [pose["translation"] for entry in entries for pose in entry["poses"] if pose["track_id"] == 1]
    np.testing.assert_allclose(translations, [[0.01 * index, 0, 0.6] for index in (0, 1, 3, 4)], atol=0.002)

    rows = recording["initial_poses"].read_text()
    for old, new, message in (
        ("5 0 600", "0.005 0 0.6", "Give the translations in"),
        ("0,0,1,", "0,0,7,", "has object 7"),
    ):
        recording["initial_poses"].write_text(rows.replace(old, new))
        text = run_track_command(recording, output, status=2)
        assert "poses.csv" in text and message in text and read_entries(output) == entries


@pytest.mark.slow
def test_track_files_keeps_finished_frames_after_interruption(recording, tmp_path, monkeypatch):
    update_frame, frames = Tracker.update_frame, []

    def interrupt_fourth_frame(tracker, frame, *arguments):
        frames.append(frame)
        if len(frames) == 4:
            assert len(read_entries(tmp_path / "out")) == 3
            signal.default_int_handler(signal.SIGINT, None)
        return update_frame(tracker, frame, *arguments)

    monkeypatch.setattr(Tracker, "update_frame", interrupt_fourth_frame)
    with pytest.raises(KeyboardInterrupt):
        track_files("run", **recording, output_directory=tmp_path / "out")
    assert len(read_entries(tmp_path / "out")) == VideoFile(tmp_path / "out" / "overlay.mp4").frame_count == 3


@pytest.mark.parametrize(
    ("pose", "message"),
    [
        (Pose(np.eye(3), [0, 0, 600]), "Give the translations in"),
        (Pose(np.eye(3), [0, 0, 60]), "Give the translations in"),
        (Pose(np.eye(3), [0, 0, 0.0006]), "Give the translations in"),
        (Pose(np.eye(3), [0, 0, np.nan]), "finite"),
        (Pose(-np.eye(3), [0, 0, 0.6]), "not orthonormal"),
        (np.eye(3), "expected a rotation"),
    ],
)
def test_tracker_rejects_invalid_initial_pose(estimator, pose, message):
    with pytest.raises(UserError, match=message):
        estimator.create_tracker().update(*render_frame([(DUCK, create_pose(0))]), objects=[DUCK], initial_poses=[pose])


def test_create_tracker_rejects_run_without_search():
    with pytest.raises(UserError, match=r"model\.search=true"):
        Estimator(Pipeline(InputSpec(PatchSpec(128, 2.0)), None), {}, OBJECTS).create_tracker()


def test_schedule_search_backs_off_until_the_occlusion_ends():
    track = create_track(OBJECTS[DUCK], create_pose(0), 1.0)

    def advance_frame(occluded_fraction):
        track.record_result(track.result._replace(score=0.0, occluded_fraction=occluded_fraction))
        return track.schedule_search()

    intervals = np.diff(np.flatnonzero([advance_frame(1.0) for _ in range(2000)]))
    assert (intervals[0], intervals[-1]) == (4, 30) and (np.diff(intervals) >= 0).all()
    assert all(advance_frame(0.0) for _ in range(3)) and track.needs_detection
