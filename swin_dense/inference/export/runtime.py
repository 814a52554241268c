"""An exported file as a function from images to results, on ONNX Runtime alone."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from swin_dense.compat.many_bands import resize
from swin_dense.errors import UserError
from swin_dense.inference.base import BaseModel
from swin_dense.inference.export.decode import label_map
from swin_dense.inference.export.description import explain_missing_extra, read_description
from swin_dense.inference.result import Result
from swin_dense.ops.paste import paste
from swin_dense.rle import encode_crop

with explain_missing_extra():
    import onnxruntime


class Session:
    """Call it with a graph's inputs by name, for its outputs by name."""

    def __init__(self, model: Path | bytes, device: str = 'cpu', threads: int | None = None) -> None:
        options, limit = onnxruntime.SessionOptions(), os.environ.get('OMP_NUM_THREADS', '')
        # ONNX Runtime ignores the variable that limits PyTorch. Zero leaves the choice to it.
        options.intra_op_num_threads = threads or (int(limit) if limit.isdecimal() else 0)
        self._session = onnxruntime.InferenceSession(model, options, _providers(device))
        if device != 'cpu' and 'CUDAExecutionProvider' not in self._session.get_providers():
            raise UserError(f'ONNX Runtime cannot start on {device!r}. Install the CUDA and cuDNN that it needs.')
        self.metadata: dict[str, str] = self._session.get_modelmeta().custom_metadata_map

    def __call__(self, **inputs: np.ndarray) -> dict[str, np.ndarray]:
        names = [output.name for output in self._session.get_outputs()]
        return dict(zip(names, self._session.run(names, inputs), strict=True))


def _providers(device: str) -> list[Any]:
    kind, _, index = device.partition(':')
    if kind == 'cpu':
        return ['CPUExecutionProvider']
    if kind != 'cuda' or 'CUDAExecutionProvider' not in onnxruntime.get_available_providers():
        raise UserError(f"ONNX Runtime cannot run on {device!r} here. Use 'cpu', or 'cuda' with onnxruntime-gpu.")
    return [('CUDAExecutionProvider', {'device_id': index or '0'}), 'CPUExecutionProvider']


class OnnxModel(BaseModel):
    def __init__(self, path: Path, device: str = 'cpu', threads: int | None = None) -> None:
        if not path.is_file():
            raise UserError(f'There is no file {path}. Write one with `swin-dense export`.')
        try:
            self.session = Session(path, device, threads)
        except UserError:
            raise
        except Exception as error:  # ONNX Runtime's errors share no narrower class.
            raise UserError(f'ONNX Runtime cannot load {path}. If it is damaged, export it again. {error}') from error
        self.description = about = read_description(self.session.metadata, str(path))
        if about.task == 'backbone':
            raise UserError(f'{path} is a backbone, which gives features only. Export the model without --backbone.')
        self.task, self.class_names, self.category_ids = about.task, about.class_names, about.category_ids
        self.reader, self.tile = about.reader, about.tile

    def infer(self, images: Sequence[np.ndarray]) -> list[Result]:
        return list(map(self._infer_one, images))

    def _infer_one(self, image: np.ndarray) -> Result:
        about = self.description
        height, width = size = image.shape[:2]
        fed = about.resize.size(height, width) if about.resize else size
        images = resize(self.reader.scale(image), fed[::-1], interpolation=cv2.INTER_LINEAR)[None]
        result = Result(class_names=self.class_names)
        if self.task == 'semantic':
            result.label_map = label_map(self.session(images=images)['logits'][0], fed, size, about.align_corners)
            return result
        found = self.session(images=images, score_threshold=np.array([about.score_threshold], np.float32))
        result.boxes = found['boxes'] / np.array([fed[1] / width, fed[0] / height] * 2, np.float32)
        result.scores, result.labels = found['scores'], found['labels']
        if about.mask_threshold is not None:
            crops = (paste(mask, box, *size) for mask, box in zip(found['masks'], result.boxes.tolist(), strict=True))
            result.rles = [encode_crop(crop >= about.mask_threshold, x, y, *size) for crop, x, y in crops]
        return result
