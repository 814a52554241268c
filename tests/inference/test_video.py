from fractions import Fraction

import av
import numpy as np
import pytest

from swin_dense.inference.video import VideoReader, writing_video


def encode(path, stamps, codec='libx264', form='yuv420p', size=(64, 96), spoilt=(), **settings):
    """Frame k is a flat grey of 10 k. `stamps` are in milliseconds."""
    with av.open(path, 'w') as video:
        stream = video.add_stream(codec, 25)
        settings |= dict(height=size[0], width=size[1], pix_fmt=form, time_base=Fraction(1, 1000))
        for name, value in settings.items():
            setattr(stream.codec_context, name, value)
        for index, stamp in enumerate(stamps):
            frame = av.VideoFrame.from_ndarray(np.full((*size, 3), 10 * index, np.uint8), 'rgb24')
            frame.pts, frame.time_base = stamp, Fraction(1, 1000)
            for packet in stream.encode(frame):
                packet.update(bytes(packet.size) if index in spoilt else bytes(packet))
                video.mux(packet)
        video.mux(stream.encode())
    return path


@pytest.mark.parametrize('size', [(64, 96), (65, 97)], ids=['even', 'odd'])
def test_a_copy_has_the_size_times_and_colours_of_its_source(tmp_path, size):
    stamps, colour = [0, 40, 80, 500, 510, 1500, 1540], (200, 40, 90)
    source = encode(tmp_path / 'a.mp4', stamps, form='yuv444p', size=size, sample_aspect_ratio=Fraction(4, 3))
    with (tmp_path / 'b.mp4').open('wb') as file, writing_video(file, source) as add:
        for frame in VideoReader(source):
            add(np.full_like(frame.pixels, colour), frame.seconds)
    with av.open(tmp_path / 'b.mp4') as video:
        stream, frames = video.streams.video[0], list(video.decode())
        assert (stream.codec.name, stream.height, stream.width) == ('h264', *size) and video.duration > 1.54e6
        assert stream.sample_aspect_ratio == Fraction(4, 3) and (frames[0].format.name == 'yuv420p') == (size[0] == 64)
    assert [round(frame.time * 1000) for frame in frames] == stamps
    assert frames[0].to_ndarray(format='rgb24')[9, 9].tolist() == pytest.approx(colour, abs=4)


def test_frames_keep_their_numbers_after_one_is_lost(tmp_path):
    video = VideoReader(encode(tmp_path / 'a.mov', range(0, 800, 40), 'png', 'rgb24', spoilt=(5, 6)))
    numbers = {frame.number: frame.pixels[0, 0, 0] // 10 for frame in video}
    assert numbers == {number: number for number in range(20) if number not in (5, 6)}
    assert 'damaged near frame 5' in video.problem
