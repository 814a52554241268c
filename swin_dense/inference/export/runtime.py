"""An exported file as a function from images to results, without PyTorch."""

from collections.abc import Sequence
from numbers import Integral
from pathlib import Path

import numpy as np

from swin_dense.errors import UserError
from swin_dense.inference.base import BaseModel
from swin_dense.inference.export.decode import label_map
from swin_dense.inference.export.description import read_description
from swin_dense.inference.export.sessions import Session, open_session
from swin_dense.inference.result import Result
from swin_dense.inference.uncertainty import of_logits, sampling_step
from swin_dense.ops.paste import paste
from swin_dense.rle import encode_crop


class OnnxModel(BaseModel):
    """`runtime` names the one in use: 'openvino' or 'onnxruntime'."""

    def __init__(self, session: Session, source: str) -> None:
        self.session, self.runtime = session, session.name
        self.description = about = read_description(session.metadata, source)
        if about.task == 'backbone':
            raise UserError(f'{source} is a backbone, which gives features only. Export the model without --backbone.')
        self.task, self.class_names, self.category_ids = about.task, about.class_names, about.category_ids
        self.reader, self.tile, self.detection_cap = about.reader, about.tile, about.max_detections
        if about.best_threshold is not None:
            self.score_threshold = about.best_threshold

    def infer(self, images: Sequence[np.ndarray]) -> list[Result]:
        size, batch = images[0].shape[:2], np.stack([self.description.feed(image) for image in images])
        if self.task != 'semantic':
            return [self._detect(image[None], *size) for image in batch]
        return [self._label(logits, batch.shape[1:3], size) for logits in self.session(images=batch)['logits']]

    def _label(self, logits: np.ndarray, fed: Sequence[int], size: Sequence[int]) -> Result:
        labels, step = label_map(logits, fed, size, self.description.align_corners), sampling_step(*logits.shape[1:])
        return Result(class_names=self.class_names, label_map=labels, uncertainty=of_logits(logits[:, ::step, ::step]))

    def _detect(self, images: np.ndarray, height: int, width: int) -> Result:
        about = self.description
        found = self.session(**about.inputs(images))
        boxes = found['boxes'] / np.array([images.shape[2] / width, images.shape[1] / height] * 2, np.float32)
        result = Result(class_names=self.class_names, boxes=boxes, scores=found['scores'], labels=found['labels'])
        if about.mask_threshold is not None:
            crops = (paste(mask, box, height, width) for mask, box in zip(found['masks'], boxes.tolist(), strict=True))
            result.rles = [encode_crop(crop >= about.mask_threshold, x, y, height, width) for crop, x, y in crops]
        return result


def load_exported(
    path: Path, device: object = None, precision: str | None = None, runtime: str | None = None
) -> OnnxModel:
    if not path.is_file():
        raise UserError(f'There is no file {path}. Write one with `swin-dense export`.')
    if precision not in (None, 'fp32', 'bf16', 'int8'):
        raise UserError(f'An exported file runs in fp32, bf16 or int8, not in --precision {precision}.')
    name = f'cuda:{device}' if isinstance(device, Integral) else str(device or 'cpu')
    model = OnnxModel(open_session(path, runtime, name, precision), str(path))
    if precision and (precision == 'int8') != (model.description.precision == 'int8'):
        raise UserError(
            f'{path} was exported in {model.description.precision}, so it cannot run in {precision}. '
            'Leave --precision out, or export it again.'
        )
    return model
