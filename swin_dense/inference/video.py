"""Reading and writing videos as RGB frames."""

import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import numpy as np

from swin_dense.errors import UserError
from swin_dense.files import write_atomically

VIDEO_SUFFIXES = frozenset({'.mp4', '.m4v', '.mov', '.avi', '.mkv', '.webm', '.mpg', '.mpeg', '.wmv'})


class VideoReader:
    """Iterates over a video's frames. Afterwards, `problem` says what was wrong with the file, if anything."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.fps = 25.0
        self.problem = ''

    def __iter__(self) -> Iterator[np.ndarray]:
        # Absolute, so that FFmpeg cannot take the name for an address.
        name = str(self.path.absolute())
        if name.encode(errors='replace').decode() != name:  # OpenCV crashes on these
            self.problem = 'the path is not valid Unicode. Rename it.'
            return
        capture = cv2.VideoCapture(name, cv2.CAP_FFMPEG)
        try:
            yield from self._frames(capture)
        finally:
            capture.release()

    def _frames(self, capture: cv2.VideoCapture) -> Iterator[np.ndarray]:
        if (fps := capture.get(cv2.CAP_PROP_FPS)) > 0:
            self.fps = fps
        stated = capture.get(cv2.CAP_PROP_FRAME_COUNT)
        count, seconds = 0, 0.0
        while (frame := capture.read()[1]) is not None:
            count, seconds = count + 1, capture.get(cv2.CAP_PROP_POS_MSEC) / 1000
            yield cv2.cvtColor(frame, cv2.COLOR_BGR2RGB)
        if not count:
            self.problem = 'unreadable, or not a video of a supported kind. Replace it, or convert it to H.264 MP4.'
        # Some containers state only a duration, which includes the sound and says little if the frame rate varies.
        elif max(count, seconds * self.fps + 1) < 0.9 * stated - 1:
            self.problem = f'truncated or damaged: only {count} of {stated:.0f} frames could be read and predicted.'


def write_video(path: Path, frames: Iterable[np.ndarray], source: VideoReader) -> None:
    """Write an MP4 at the frame rate of `source`, or nothing if there are no frames."""
    with TemporaryDirectory() as folder:
        draft, writer = Path(folder, 'draft.mp4'), cv2.VideoWriter()
        try:
            for frame in frames:
                if not writer.isOpened():
                    codec, size = cv2.VideoWriter.fourcc(*'mp4v'), (frame.shape[1], frame.shape[0])
                    # MPEG-4 stores the rate as a fraction with terms under 65536.
                    if not writer.open(str(draft), cv2.CAP_FFMPEG, codec, round(source.fps, 2), size):
                        raise UserError(f'Cannot encode {path} at {size[0]}x{size[1]}. Give its frames as images.')
                writer.write(cv2.cvtColor(frame, cv2.COLOR_RGB2BGR))
        finally:
            writer.release()
        if draft.exists():
            with draft.open('rb') as encoded, write_atomically(path) as file:
                shutil.copyfileobj(encoded, file)
