"""What an exported file says about itself. Each field is one metadata entry, written as JSON."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Literal

import cv2
import msgspec
import numpy as np

from swin_dense.compat.many_bands import resize
from swin_dense.data.bands import Reader
from swin_dense.errors import UserError

_Side = Annotated[int, msgspec.Meta(ge=1, le=16384)]


class Resize(msgspec.Struct):
    """Scale an image, up or down, to the largest size that keeps its shape and these two limits."""

    long_side: _Side
    short_side: _Side

    def size(self, height: int, width: int) -> tuple[int, int]:
        scale = min(self.long_side / max(height, width), self.short_side / min(height, width))
        return max(int(height * scale + 0.5), 1), max(int(width * scale + 0.5), 1)


class Description(msgspec.Struct, kw_only=True):
    swin_dense_format: Literal[1, 2]  # 2 only where a reader of 1 would feed the graph wrongly
    task: Literal['boxes', 'instances', 'semantic', 'backbone']
    class_names: list[str] = []
    category_ids: list[int] | None = None
    resize: Resize | None = None
    tile: _Side | None = None  # larger images are predicted in tiles of this side
    precision: Literal['fp32', 'int8'] = 'fp32'
    score_threshold: float | None = None  # the config's, below which no object is given
    best_threshold: Annotated[float, msgspec.Meta(ge=0, le=1)] | None = None  # by F1 in validation
    max_detections: Annotated[int, msgspec.Meta(ge=1)] | None = None
    mask_threshold: float | None = None
    align_corners: bool = False
    # How the run read its data folder, and digests of the names of the images that it held out, for `test`.
    data_options: dict[Literal['task', 'train_split', 'val_split', 'mask_zero', 'mask_255'], str] = {}
    held_out: list[str] = []
    reader: Reader = msgspec.field(default_factory=lambda: Reader(force_rgb=True))  # as before there was this entry

    def feed(self, image: np.ndarray) -> np.ndarray:
        """An image from `reader.read`, as the graph takes it."""
        size = self.resize.size(*image.shape[:2]) if self.resize else image.shape[:2]
        return resize(self.reader.scale(image), size[::-1], interpolation=cv2.INTER_LINEAR)

    def inputs(self, images: np.ndarray) -> dict[str, np.ndarray]:
        floor = (
            {} if self.score_threshold is None else {'score_threshold': np.array([self.score_threshold], np.float32)}
        )
        return {'images': images} | floor

    def to_metadata(self) -> dict[str, str]:
        return {key: json.dumps(value) for key, value in msgspec.to_builtins(self).items()}


def read_description(metadata: Mapping[str, str], source: str) -> Description:
    try:
        fields = {key: json.loads(metadata[key]) for key in Description.__struct_fields__ if key in metadata}
        return msgspec.convert(fields, Description)
    except (json.JSONDecodeError, msgspec.ValidationError) as error:
        raise UserError(
            f'{source} lacks the metadata that this version of `swin-dense export` writes ({error}). '
            'Export it again, or upgrade swin_dense.'
        ) from error


@contextmanager
def explain_missing_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name not in ('onnx', 'onnx_ir', 'onnxscript', 'onnxruntime', 'openvino'):
            raise
        raise UserError(f"ONNX files need {error.name}. Install the extra: pip install 'swin_dense[export]'") from error
