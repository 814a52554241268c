"""A split of a data folder as an mmengine data set."""

import random
from collections.abc import Callable
from typing import Any

import cv2
import numpy as np
import torch
from mmcv.transforms import BaseTransform
from mmengine.dataset import BaseDataset
from mmengine.registry import TRANSFORMS

from swin_dense.compat.many_bands import repair_mmcv_geometry
from swin_dense.data.bands import Reader
from swin_dense.data.spec import DatasetSpec, Sample
from swin_dense.errors import UserError
from swin_dense.report.tags import colour

repair_mmcv_geometry()


def seed_everything(seed: int, device: torch.device | None = None) -> None:
    """Naming the `device` spares the others, for each of which PyTorch would walk the stack to note who asked."""
    random.seed(seed)
    np.random.seed(seed)
    if device is None:
        torch.manual_seed(seed)
        return
    torch.default_generator.manual_seed(seed)
    if device.type != 'cpu':
        module = torch.get_device_module(device)
        (getattr(module, 'manual_seed_all', None) or module.manual_seed)(seed)


class FolderDataset(BaseDataset):
    """Subclasses say what the pipeline needs to know of a sample's labels."""

    def __init__(
        self,
        spec: DatasetSpec,
        split: str,
        pipeline: list,
        filter_cfg: dict | None = None,
        indices: int | list[int] | None = None,
        serialize_data: bool = True,
        max_refetch: int = 1000,
    ) -> None:
        self.spec, self.split = spec, split
        samples = self.usable(spec.splits[split], **filter_cfg or {}) if split == 'train' else spec.splits[split]
        if isinstance(indices, int):
            samples = samples[:indices] if indices >= 0 else samples[indices:]
        self.samples = [samples[index] for index in indices] if isinstance(indices, list | tuple) else samples
        if not self.samples:
            raise UserError(f'No {split} image is left by indices={indices} and filter_cfg={filter_cfg}.')
        super().__init__(
            metainfo={'classes': tuple(spec.classes), 'palette': [colour(label) for label in range(len(spec.classes))]},
            pipeline=pipeline,
            test_mode=split != 'train',
            serialize_data=serialize_data,
            max_refetch=max_refetch,
        )

    def usable(self, samples: list[Sample], min_size: int = 0) -> list[Sample]:
        """The samples to train on. The arguments are the settings of `filter_cfg`."""
        return [sample for sample in samples if min(sample.width, sample.height) >= min_size]

    def labels(self, sample: Sample) -> dict[str, Any]:
        raise NotImplementedError

    def groups(self) -> np.ndarray:
        """A number for each sample. Batches keep to one group where they can."""
        return np.zeros(len(self.samples), int)

    def get_cat_ids(self, index: int) -> list[int]:
        """The classes in a sample, for the wrappers and samplers that balance them."""
        sample = self.samples[index]
        return [item.label for item in sample.instances] or list(sample.mask_labels)

    def load_data_list(self) -> list[dict]:
        return [
            dict(img_path=str(sample.path), img_id=sample.id, height=sample.height, width=sample.width)
            | self.labels(sample)
            for sample in self.samples
        ]


class DecodedFiles:
    """Keeps arrays until `megabytes` are full. Under shuffling, replacing older ones would gain nothing."""

    def __init__(self, megabytes: int) -> None:
        self.room, self.kept = megabytes * 2**20, dict[str, np.ndarray]()

    def read(self, path: str, decode: Callable[[Any], np.ndarray]) -> np.ndarray:
        if path not in self.kept:
            if (array := decode(path)).nbytes > self.room:
                return array
            self.room, self.kept[path] = self.room - array.nbytes, array
        return self.kept[path].copy()  # Later transforms may work in place.


@TRANSFORMS.register_module()
class ReadImage(BaseTransform):
    """Read `img_path`, or take `img`, as an upright array. mmdet's and mmseg's configs expect the order 'bgr'.

    Up to `cache_mb` of decoded images stay in memory. The other arguments are those of `Reader`, which training fits.
    """

    def __init__(
        self,
        channel_order: str = 'rgb',
        to_float32: bool = False,
        scaling: dict | None = None,
        force_rgb: bool = False,
        cache_mb: int = 0,
    ) -> None:
        if channel_order not in ('rgb', 'bgr'):
            raise UserError(f"ReadImage takes channel_order='rgb' or 'bgr', not {channel_order!r}.")
        self.channel_order, self.to_float32, self.files = channel_order, to_float32, DecodedFiles(cache_mb)
        self.reader = Reader.of({'scaling': scaling, 'force_rgb': force_rgb})
        if channel_order == 'bgr' and self.reader.channels != 3:
            raise UserError(f"ReadImage cannot give {self.reader.kind} in channel_order='bgr'. Use 'rgb'.")

    def transform(self, results: dict) -> dict:
        read = self.reader.read
        image = read(results['img']) if 'img' in results else self.files.read(results['img_path'], read)
        image = self.reader.scale(image)
        image = cv2.cvtColor(image, cv2.COLOR_RGB2BGR) if self.channel_order == 'bgr' else image
        results['img'] = image.astype(np.float32) if self.to_float32 else image
        height, width = results['img_shape'] = results['ori_shape'] = image.shape[:2]
        if (results.get('height', height), results.get('width', width)) != (height, width):
            raise UserError(
                f'{results["img_path"]} is {width}x{height}, but its labels are for '
                f'{results["width"]}x{results["height"]}. Check the folder with `swin-dense check-data`.'
            )
        return results
