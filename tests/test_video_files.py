"""Tests of video files and of frame streams from videos and image directories."""

import json
from contextlib import closing

import av
import numpy as np
import pytest
from PIL import Image

from data_pipelines.io.frame_streams import FrameStream
from data_pipelines.io.videos import VideoFile, open_video_writer
from posejax.types import UserError

CAMERA = {"fx": 60, "fy": 60, "cx": 31.5, "cy": 23.5}
COLORS = np.random.default_rng(0).integers(256, size=(4, 48, 64, 3), dtype=np.uint8)
DEPTHS = np.random.default_rng(1).integers(65536, size=(4, 48, 64), dtype=np.uint16)


def write_lossless_video(path, images):
    is_depth = images[0].ndim == 2
    with path.open("wb") as file, av.open(file, "w", "matroska") as container:
        stream = container.add_stream("ffv1", 25, {"level": "3"})
        (stream.cctx.height, stream.cctx.width), stream.cctx.pix_fmt = (
            images[0].shape[:2],
            "gray16le" if is_depth else "bgr0",
        )
        for image in images:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "gray16le" if is_depth else "rgb24")))
        container.mux(stream.encode())
    return path


def write_images(directory, images):
    directory.mkdir()
    for index, image in enumerate(images):
        Image.fromarray(image).save(directory / f"{5 * index}.png")  # Numeric order differs from that of the text.
    return directory


@pytest.fixture
def camera(tmp_path):
    (tmp_path / "camera.json").write_text(json.dumps(CAMERA))
    return tmp_path / "camera.json"


@pytest.mark.parametrize("write_depth", [write_lossless_video, write_images])
@pytest.mark.parametrize("write_color", [write_lossless_video, write_images])
def test_frame_stream_returns_stored_values_in_order(tmp_path, camera, write_color, write_depth):
    stream = FrameStream(
        write_color(tmp_path / "rgb.mkv", COLORS), write_depth(tmp_path / "z.mkv", DEPTHS), camera, 0.1
    )
    frames = [read_frame() for _, read_frame in stream.iterate_frames()]
    np.testing.assert_array_equal([frame.rgb for frame in frames], COLORS)
    np.testing.assert_allclose([frame.depth for frame in frames], DEPTHS / 10_000, rtol=1e-6)
    assert stream.frame_rate == (25 if write_color is write_lossless_video else None)


@pytest.mark.parametrize("write_frames", [write_lossless_video, write_images])
def test_frame_stream_rejects_unequal_frame_counts(tmp_path, camera, write_frames):
    with pytest.raises(UserError, match=r"rgb.mkv has 4 frames, but .*z.mkv has 3"):
        FrameStream(write_frames(tmp_path / "rgb.mkv", COLORS), write_frames(tmp_path / "z.mkv", DEPTHS[:3]), camera)


def test_frame_stream_rejects_only_the_frame_of_another_size(tmp_path, camera):
    rgb = write_images(tmp_path / "rgb", [COLORS[0], COLORS[1, :46], COLORS[2]])
    stream = FrameStream(rgb, write_images(tmp_path / "depth", DEPTHS[:3]), camera)
    first, second, third = (read_frame for _, read_frame in stream.iterate_frames())
    first()
    with pytest.raises(UserError, match=r"5.png has shape \(46, 64\), expected \(48, 64\)"):
        second()
    np.testing.assert_array_equal(third().rgb, COLORS[2])


def test_decode_frames_rejects_color_video_as_depth(tmp_path):
    with pytest.raises(UserError, match=r"z.mkv has the pixel format bgr0, expected gray16le"):
        next(VideoFile(write_lossless_video(tmp_path / "z.mkv", COLORS)).decode_frames(is_depth=True))


def test_decode_frames_yields_frames_before_the_damage_and_names_the_file(tmp_path):
    content = bytearray((path := write_lossless_video(tmp_path / "z.mkv", DEPTHS)).read_bytes())
    content[len(content) * 5 // 8] ^= 255  # in the third of four frames
    path.write_bytes(content)
    frames = VideoFile(path).decode_frames(is_depth=True)
    np.testing.assert_array_equal([next(frames), next(frames)], DEPTHS[:2])
    with pytest.raises(UserError, match=r"z\.mkv"):
        next(frames)


def test_video_file_rejects_playlist_of_local_video(tmp_path):
    write_lossless_video(tmp_path / "other.mkv", COLORS)
    (path := tmp_path / "list.mkv").write_text("ffconcat version 1.0\nfile other.mkv\n")
    with pytest.raises(UserError, match=r"list.mkv cannot be read as a video"):
        VideoFile(path)


def test_open_video_writer_leaves_playable_fragments_before_it_closes(tmp_path):
    with open_video_writer(tmp_path / "a.mp4", (47, 63), 30) as write_frame:
        for index in range(40):
            write_frame(np.full((47, 63, 3), 6 * index, np.uint8))
        (tmp_path / "killed.mp4").write_bytes((tmp_path / "a.mp4").read_bytes())
    assert VideoFile(tmp_path / "killed.mp4").frame_count >= 25
    with closing(VideoFile(tmp_path / "a.mp4").decode_frames(is_depth=False)) as frames:
        np.testing.assert_allclose([frame.mean() for frame in frames], 6 * np.arange(40), atol=3)
