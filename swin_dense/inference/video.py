"""Reading and writing videos as RGB frames, through PyAV, which reports what OpenCV's FFmpeg keeps to itself."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

VIDEO_SUFFIXES = frozenset({'.mp4', '.m4v', '.mov', '.avi', '.mkv', '.webm', '.mpg', '.mpeg', '.wmv'})
# FFmpeg logs these as errors for sound files from webcams, and for those cut from a longer stream.
_HARMLESS = re.compile('APP fields|mmco|SEI|co located POCs|[Mm]issing reference picture|number of reference frames')
_UNREADABLE = 'unreadable, or not a video of a supported kind. Replace it, or convert it to H.264 MP4.'


class VideoReader:
    """Iterates over a video's upright frames. Afterwards, `problem` says what was wrong with the file, if anything."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.fps = Fraction(25)
        self.problem = ''
        self._count = 0

    def __iter__(self) -> Iterator[np.ndarray]:
        import av

        try:
            # Given an open file and no protocol, FFmpeg cannot follow a playlist to other files or addresses.
            options = {'protocol_whitelist': 'none'}
            with self.path.open('rb') as file, av.open(file, 'r', options=options) as video:
                if video.streams.video and video.streams.video[0].codec_context:
                    yield from self._frames(video, video.streams.video[0])
        except (av.FFmpegError, OSError) as error:
            self._note(str(error.strerror))
        if not self._count:
            self.problem = _UNREADABLE

    def _frames(self, video: Any, stream: Any) -> Iterator[np.ndarray]:
        if rate := stream.average_rate or stream.guessed_rate:
            self.fps = Fraction(rate.numerator, rate.denominator).limit_denominator(1001)
        stream.codec_context.thread_count = 1  # The complaints of other threads would be missed.
        packets, seconds = video.demux(stream), 0.0
        while (frames := self._decode_next(packets)) is not None:
            for frame in frames:
                if frame.is_corrupt:
                    self._note('parts of a frame are missing')
                self._count, seconds = self._count + 1, frame.time or 0
                yield np.ascontiguousarray(np.rot90(frame.to_ndarray(format='rgb24'), round(frame.rotation / 90)))
        # Some containers state only a duration, which includes the sound and says little if the frame rate varies.
        stated = stream.frames or (video.duration or 0) / 1e6 * self.fps
        if max(self._count, seconds * self.fps + 1) < 0.9 * stated - 1:
            self.problem = f'truncated or damaged: only {self._count} of {stated:.0f} frames could be read.'

    def _decode_next(self, packets: Iterator[Any]) -> list[Any] | None:
        """The frames of the next packet, or None at the end."""
        import av

        with _ffmpeg_errors() as logged:
            packet = next(packets, None)
            try:
                frames = None if packet is None else packet.decode()
            except av.FFmpegError as error:
                self._note(str(error.strerror))
                frames = []
        for *_, message in logged:
            if not _HARMLESS.search(message):
                self._note(message.strip())
        return frames

    def _note(self, reason: str) -> None:
        self.problem = self.problem or f'damaged near frame {self._count} ({reason}). Frames after it may be wrong.'


@contextmanager
def _ffmpeg_errors() -> Iterator[list[tuple[int, str, str]]]:
    """Most decoders hide damage behind guessed pixels, and mention it only in their log."""
    from av import logging

    level, skipping = logging.get_level(), logging.get_skip_repeated()
    logging.set_level(logging.ERROR)
    logging.set_skip_repeated(False)
    try:
        with logging.Capture() as logged:
            yield logged
    finally:
        logging.set_level(level)
        logging.set_skip_repeated(skipping)


def write_video(file: BinaryIO, frames: Iterable[np.ndarray], fps: Fraction) -> None:
    """Write H.264 in MP4, which browsers play. It needs even sides, so an odd one gets its last line twice."""
    import av

    try:
        with av.open(file, 'w', 'mp4') as video:
            stream = video.add_stream('libx264', fps, {'preset': 'veryfast', 'crf': '20'})
            for index, frame in enumerate(frames):
                even = np.pad(frame, [(0, frame.shape[0] % 2), (0, frame.shape[1] % 2), (0, 0)], 'edge')
                if not index:
                    stream.codec_context.height, stream.codec_context.width = even.shape[:2]
                video.mux(stream.encode(av.VideoFrame.from_ndarray(even, 'rgb24')))
            video.mux(stream.encode())
    except av.FFmpegError as error:
        raise OSError(error.errno, f'the video encoder failed ({error.strerror})') from error
