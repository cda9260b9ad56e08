"""Reading and writing of video files with PyAV, which only ever receives open file objects."""

from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from posejax.files import translate_read_errors
from posejax.types import MAX_PIXEL_COUNT, UserError

VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".nut")
# FFmpeg detects the format by content. These exclude playlists, which would open other files or URLs.
_CONTAINER_OPTIONS = {"format_whitelist": "mov,matroska,avi,nut", "protocol_whitelist": "none"}
_DEPTH_FORMATS = ("gray16le", "gray16be")


def is_video(path: Path) -> bool:
    """Return whether `path` is a file with the suffix of a video."""
    return path.suffix.lower() in VIDEO_SUFFIXES and not path.is_dir()


@contextmanager
def _capture_errors() -> Iterator[list[Any]]:
    """Yield the list of the errors that FFmpeg logs in this thread."""
    import av

    level = av.logging.get_level()
    av.logging.set_level(av.logging.ERROR)
    try:
        with av.logging.Capture() as errors:
            yield errors
    finally:
        av.logging.set_level(level)


class VideoFile:
    """The first video stream of a file."""

    def __init__(self, path: Path) -> None:
        import av

        self.path, self.frame_count = path, 0
        with self._open_stream() as stream:
            self.frame_rate = float(stream.average_rate or 0) or None
            # A header may lack the count. `decode_frames` reports a damaged packet when it reaches it.
            with suppress(av.FFmpegError):
                for packet in stream.container.demux(stream):
                    self.frame_count += bool(packet.size and not packet.is_discard)
        if not self.frame_count:
            raise UserError(f"{path} has no frame.")

    @contextmanager
    def _open_stream(self) -> Iterator[Any]:
        import av

        with (
            translate_read_errors(self.path, f"a video ({', '.join(VIDEO_SUFFIXES)})", av.FFmpegError),
            self.path.open("rb") as file,
            av.open(file, "r", container_options=_CONTAINER_OPTIONS) as container,
        ):
            if not container.streams.video:
                raise UserError(f"{self.path} has no video stream.")
            stream = container.streams.video[0]
            stream.cctx.options = {"max_pixels": str(MAX_PIXEL_COUNT), "err_detect": "crccheck+explode"}
            yield stream

    def decode_frames(self, is_depth: bool) -> Generator[np.ndarray, None, None]:
        """Yield `frame_count` images: uint8 [H, W, 3], or with `is_depth` the unchanged uint16 values [H, W]."""
        with self._open_stream() as stream:
            frames = stream.container.decode(stream)
            for index in range(self.frame_count):
                with _capture_errors() as errors:
                    frame = next(frames, None)
                # FFV1 only logs a wrong checksum, and repeats pixels of the previous frame.
                if frame is None or (is_depth and errors):
                    raise UserError(f"{self.path} is damaged at frame {index} of {self.frame_count}.")
                if is_depth and frame.format.name not in _DEPTH_FORMATS:
                    raise UserError(
                        f"{self.path} has the pixel format {frame.format.name}, expected gray16le. "
                        "Store depth without loss, as with `ffmpeg -c:v ffv1 -pix_fmt gray16le`."
                    )
                yield frame.to_ndarray() if is_depth else frame.to_ndarray(format="rgb24")


@contextmanager
def open_video_writer(path: Path, shape: tuple[int, ...], frame_rate: float) -> Iterator[Callable[[np.ndarray], None]]:
    """Yield a function that appends an RGB image to the H.264 file `path`, whose size is `shape` rounded up to even.

    The MP4 is fragmented, so that a killed process leaves all but the last fragment playable.
    """
    import av

    options = {"movflags": "empty_moov+default_base_moof", "frag_duration": "500000", "flush_packets": "1"}
    with path.open("wb") as file, av.open(file, "w", "mp4", container_options=options) as container:
        rate = Fraction(frame_rate).limit_denominator(1001)
        stream: Any = container.add_stream("h264", rate, {"preset": "ultrafast", "tune": "zerolatency"})
        stream.cctx.height, stream.cctx.width = (size + size % 2 for size in shape[:2])
        stream.cctx.pix_fmt = "yuv420p"

        def write_frame(rgb: np.ndarray) -> None:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(rgb, "rgb24")))
            file.flush()

        try:
            yield write_frame
        finally:
            container.mux(stream.encode())
