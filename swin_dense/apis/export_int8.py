"""Calibrating an exported graph in int8 on a data folder, and scoring what that costs."""

from collections.abc import Callable, Mapping
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from msgspec.structs import replace

from swin_dense.apis.evaluate import evaluate
from swin_dense.apis.export_scoring import stand_ins
from swin_dense.config.data import read_data
from swin_dense.inference.export.description import Description
from swin_dense.inference.export.write import serialise
from swin_dense.report.scores import percentage

_CALIBRATION_IMAGES = 32
_QUOTED = {'bbox_mAP': 'box AP', 'segm_mAP': 'mask AP', 'mIoU': 'mIoU'}
_USUAL_LOSS = 1  # point


class Int8Export:
    def __init__(self, about: Description, out: Path, data: Any, data_options: Mapping[str, Any]) -> None:
        """Reads the folder at once, so that its faults come to light before the long work."""
        self.about, self.reading = about, {'data': data, 'data_options': data_options}
        config, weights = stand_ins(about, out, data, data_options)
        self.splits = read_data(config, ('train', 'val'), weights).with_classes(about.class_names).splits

    def convert(self, model: Any, say: Callable[[str], object]) -> bytes:
        """The bytes of the int8 file, from the ONNX `model` in fp32."""
        from swin_dense.inference.export.quantise import quantise  # needs ONNX Runtime

        random, samples = np.random.default_rng(0), self.splits['train']
        paths = [samples[index].path for index in random.permutation(len(samples))[:_CALIBRATION_IMAGES]]
        say(f'Calibrating on {len(paths)} training images.')
        quantised = quantise(model, (self._inputs(path, random) for path in paths))
        content = serialise(quantised, replace(self.about, precision='int8'))
        say(f'Scoring fp32 and int8 on {len(self.splits["val"])} validation images:')
        before, after = self._score(serialise(model, self.about)), self._score(content)
        for name in before:
            say(f'  {name}: {before[name]:.2f} in fp32, {after[name]:.2f} in int8 ({after[name] - before[name]:+.2f})')
        if any(before[name] - after[name] > _USUAL_LOSS for name in before):
            say('int8 costs this model more than a point. An fp32 file, run with --precision bf16, would cost less.')
        return content

    def _inputs(self, path: Path, random: np.random.Generator) -> dict[str, np.ndarray]:
        """What the graph meets in use: the image, or one of its tiles."""
        image = self.about.reader.read(path)
        if side := self.about.tile:
            top, left = (random.integers(max(length - side, 0) + 1) for length in image.shape[:2])
            image = image[top : top + side, left : left + side]
        return self.about.inputs(self.about.feed(image)[None])

    def _score(self, content: bytes) -> dict[str, float]:
        with TemporaryDirectory() as folder, redirect_stdout(StringIO()):
            (path := Path(folder, 'model.onnx')).write_bytes(content)
            metrics = evaluate(path, work_dir=Path(folder, 'test'), **self.reading)
        return {title: percentage(name, metrics[name]) or 0 for name, title in _QUOTED.items() if name in metrics}
