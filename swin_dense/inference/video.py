"""Reading and writing videos as RGB frames, through PyAV, which reports what OpenCV's FFmpeg keeps to itself."""

import os
import re
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

VIDEO_SUFFIXES = frozenset({'.mp4', '.m4v', '.mov', '.avi', '.mkv', '.webm', '.mpg', '.mpeg', '.wmv'})
# FFmpeg logs these as errors for sound files from webcams, and for those cut from a longer stream.
_HARMLESS = re.compile('APP fields|mmco|SEI|co located POCs|[Mm]issing reference picture|number of reference frames')
_UNREADABLE = 'unreadable, or not a video of a supported kind. Replace it, or convert it to H.264 MP4.'
_TICK = Fraction(1, 90000)  # MPEG's unit of time
_BT709 = 1


class Frame(NamedTuple):
    pixels: np.ndarray
    number: int  # from 0, counting the frames that damage has made unreadable
    seconds: float  # from the first frame


def is_video(path: str | os.PathLike[str]) -> bool:
    return Path(path).suffix.lower() in VIDEO_SUFFIXES


def stated_frames(path: Path) -> int:
    """The number of frames that a video's header gives, or 0."""
    import av

    with suppress(av.FFmpegError, OSError, IndexError), _opened(path) as video:
        return video.streams.video[0].frames
    return 0


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    import av

    # Given an open file and no protocol, FFmpeg cannot follow a playlist to other files or addresses.
    with path.open('rb') as file, av.open(file, 'r', options={'protocol_whitelist': 'none'}) as video:
        yield video


class VideoReader:
    """Iterates over a video's upright frames. Afterwards, `problem` says what was wrong with the file, if anything."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.fps = Fraction(25)
        self.pixel_shape = Fraction(1)  # a pixel's width over its height
        self.problem = ''
        self._count = 0
        self._undecoded: list[int] = []  # the time stamps of packets that have not yet given a frame

    def __iter__(self) -> Generator[Frame, None, None]:
        import av

        try:
            with _opened(self.path) as video:
                if video.streams.video and video.streams.video[0].codec_context:
                    yield from self._frames(video, video.streams.video[0])
        except (av.FFmpegError, OSError) as error:
            self._note(str(error.strerror))
        if not self._count:
            self.problem = _UNREADABLE if self.path.exists() else 'the file is missing.'

    def _frames(self, video: Any, stream: Any) -> Iterator[Frame]:
        if rate := stream.average_rate or stream.guessed_rate:
            self.fps = Fraction(rate.numerator, rate.denominator).limit_denominator(1001)
        stream.codec_context.thread_count = 1  # The complaints of other threads would be missed.
        packets, start, seconds, lost = video.demux(stream), 0.0, 0.0, 0
        while (frames := self._decode_next(packets)) is not None:
            for frame in frames:
                if frame.is_corrupt:
                    self._note('parts of a frame are missing')
                lost += self._lost_before(frame.pts)
                number, turns = self._count + lost, round(frame.rotation / 90)
                stamp = frame.dts if video.format.name == 'avi' else frame.pts  # AVI stores only the order of decoding.
                time = None if stamp is None else float(stamp * stream.time_base)
                if not self._count:
                    start = time or 0
                else:
                    seconds = time - start if time and time - start > seconds else seconds + 1 / self.fps
                self.pixel_shape = Fraction(str(stream.sample_aspect_ratio or 1)) ** (-1 if turns % 2 else 1)
                self._count += 1
                yield Frame(np.ascontiguousarray(np.rot90(frame.to_ndarray(format='rgb24'), turns)), number, seconds)
        # Some containers state only a duration, which includes the sound and says little if the frame rate varies.
        stated = stream.frames or (video.duration or 0) / 1e6 * self.fps
        if max(self._count, (start + seconds) * self.fps + 1) < 0.9 * stated - 1:
            self.problem = f'truncated or damaged: only {self._count} of {stated:.0f} frames could be read.'

    def _lost_before(self, stamp: int | None) -> int:
        """Frames come out in order of time, so an earlier packet that gave none never will."""
        if stamp is None:
            return 0
        earlier = sum(other < stamp for other in self._undecoded)
        self._undecoded = [other for other in self._undecoded if other > stamp]
        return earlier if self.problem else 0  # Sound files have packets without a frame too, such as second fields.

    def _decode_next(self, packets: Iterator[Any]) -> list[Any] | None:
        """The frames of the next packet, or None at the end."""
        import av

        with _ffmpeg_errors() as logged:
            packet = next(packets, None)
            if packet is not None and packet.pts is not None and not packet.is_discard:
                self._undecoded.append(packet.pts)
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


@contextmanager
def writing_video(file: BinaryIO, like: Path) -> Iterator[Callable[[np.ndarray, float], None]]:
    """Yield a function that adds a picture, at its time in seconds, to an H.264 MP4 that plays as `like` does."""
    import av

    def add(picture: np.ndarray, seconds: float) -> None:
        if not codec.is_open:
            codec.height, codec.width = picture.shape[:2]
            # Every player takes colour at half size, but H.264 has that for even sides only.
            codec.pix_fmt = 'yuv444p' if codec.height % 2 or codec.width % 2 else 'yuv420p'
        frame = av.VideoFrame.from_numpy_buffer(picture, 'rgb24')
        frame = frame.reformat(
            codec.width, codec.height, codec.pix_fmt, dst_colorspace='ITU709', dst_color_range='MPEG'
        )
        frame.pts, frame.time_base = round(seconds / _TICK), _TICK
        mux(stream.encode(frame))

    def mux(packets: list[Any]) -> None:
        for packet in packets:
            packet.duration = round(1 / source.fps / _TICK)  # which only the last frame keeps
        video.mux(packets)

    with closing(iter(source := VideoReader(like))) as frames:
        next(frames, None)
    try:
        with av.open(file, 'w', 'mp4') as video:
            # With B-frames, a varying frame rate would give the file a wrong duration.
            stream = video.add_stream('libx264', source.fps, {'preset': 'veryfast', 'crf': '20', 'bf': '0'})
            codec = stream.codec_context
            codec.time_base, codec.sample_aspect_ratio, codec.colorspace = _TICK, source.pixel_shape, _BT709
            yield add
            mux(stream.encode())
    except av.FFmpegError as error:
        raise OSError(error.errno, f'the video encoder failed ({error.strerror})') from error
