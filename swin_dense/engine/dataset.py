"""A split of a data folder as an mmengine data set."""

import random
from typing import Any

import numpy as np
import torch
from mmcv.transforms import BaseTransform
from mmengine.dataset import BaseDataset
from mmengine.registry import TRANSFORMS

from swin_dense.data.images import read_image
from swin_dense.data.spec import DatasetSpec, Sample
from swin_dense.errors import UserError


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


class FolderDataset(BaseDataset):
    """Subclasses say what the pipeline needs to know of a sample's labels."""

    def __init__(self, spec: DatasetSpec, split: str, pipeline: list) -> None:
        self.spec, self.split = spec, split
        self.samples = self.usable(spec.splits[split]) if split == 'train' else spec.splits[split]
        super().__init__(metainfo={'classes': spec.classes}, pipeline=pipeline, test_mode=split != 'train')

    def usable(self, samples: list[Sample]) -> list[Sample]:
        """The samples to train on."""
        return samples

    def labels(self, sample: Sample) -> dict[str, Any]:
        raise NotImplementedError

    def groups(self) -> np.ndarray:
        """A number for each sample. Batches keep to one group where they can."""
        return np.zeros(len(self.samples), int)

    def load_data_list(self) -> list[dict]:
        return [
            dict(img_path=str(sample.path), img_id=sample.id, height=sample.height, width=sample.width)
            | ({} if self.test_mode else self.labels(sample))
            for sample in self.samples
        ]

    def __getitem__(self, key: int | tuple[int, int]) -> dict | UserError:
        """`key` may bring a seed, which makes the augmentation independent of the process that does it.

        A `UserError` is returned, not raised, because PyTorch would bury its message in a worker's traceback.
        """
        if isinstance(key, tuple):
            key, seed = key
            seed_everything(seed)
        try:
            return super().__getitem__(key)
        except UserError as error:
            return error


@TRANSFORMS.register_module()
class ReadImage(BaseTransform):
    """Read `img_path`, or take `img`, as an upright RGB array."""

    def transform(self, results: dict) -> dict:
        image = results['img'] = read_image(results['img'] if 'img' in results else results['img_path'])
        height, width = results['img_shape'] = results['ori_shape'] = image.shape[:2]
        if (results.get('height', height), results.get('width', width)) != (height, width):
            raise UserError(
                f'{results["img_path"]} is {width}x{height}, but its labels are for '
                f'{results["width"]}x{results["height"]}. Check the folder with `swin-dense check-data`.'
            )
        return results
