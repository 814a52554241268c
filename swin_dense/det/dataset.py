"""Objects from a data folder, in the form that mmdet's transforms expect."""

from typing import Any

import numpy as np
import torch
from mmcv.transforms import BaseTransform
from mmdet.registry import DATASETS, TRANSFORMS
from mmdet.structures.bbox import HorizontalBoxes
from PIL import Image

from swin_dense.data.spec import Instance, Sample
from swin_dense.engine.dataset import FolderDataset
from swin_dense.errors import UserError, logger
from swin_dense.fast.det.masks import LazyMasks
from swin_dense.rle import decode_crop, to_rle


@DATASETS.register_module()
class DetectionFolder(FolderDataset):
    """`skip_empty` leaves images without objects out of training, as the COCO recipes do."""

    def __init__(self, skip_empty: bool = False, **arguments: Any) -> None:
        self.skip_empty = skip_empty
        self.smallest = 0  # Narrower objects are ignored in training.
        super().__init__(**arguments)

    def usable(
        self, samples: list[Sample], min_size: int = 0, filter_empty_gt: bool = False, bbox_min_size: int | None = None
    ) -> list[Sample]:
        self.smallest = bbox_min_size or 0
        samples = super().usable(samples, min_size)
        labelled = [sample for sample in samples if any(map(_can_be_learnt, sample.instances))]
        if not labelled:
            raise UserError(f'The training images in {self.spec.root} hold no object of at least one pixel.')
        if (self.skip_empty or filter_empty_gt) and len(labelled) < len(samples):
            key = 'skip_empty' if self.skip_empty else 'filter_cfg.filter_empty_gt'
            logger.info(
                f'{len(samples) - len(labelled)} training images without objects are left out. To keep them: '
                f'--cfg-options train_dataloader.dataset.{key}=False'
            )
            return labelled
        return samples

    def labels(self, sample: Sample) -> dict[str, Any]:
        instances = [
            {
                'bbox': list(item.box),
                'bbox_label': item.label,
                'ignore_flag': int(item.crowd or _side(item) < self.smallest),
            }
            | ({} if item.segmentation is None else {'mask': item.segmentation})
            for item in sample.instances
            if self.test_mode or _can_be_learnt(item)
        ]
        return {'instances': instances, 'seg_map_path': sample.mask_path}

    def groups(self) -> np.ndarray:
        """Landscape and portrait images are batched apart, which saves padding."""
        return np.array([sample.width >= sample.height for sample in self.samples])


def _side(item: Instance) -> float:
    x1, y1, x2, y2 = item.box
    return min(x2 - x1, y2 - y1)


def _can_be_learnt(item: Instance) -> bool:
    return item.area > 0 and _side(item) >= 1


@TRANSFORMS.register_module()
class LoadObjects(BaseTransform):
    """In place of mmdet's `LoadAnnotations`, with masks that cost little to transform."""

    def __init__(self, with_mask: bool = True, with_stuff: bool = False) -> None:
        self.with_mask, self.with_stuff = with_mask, with_stuff

    def transform(self, results: dict) -> dict:
        instances, (height, width) = results['instances'], results['ori_shape']
        results['gt_bboxes'] = HorizontalBoxes(torch.tensor([item['bbox'] for item in instances]).float().view(-1, 4))
        results['gt_bboxes_labels'] = np.array([item['bbox_label'] for item in instances], np.int64)
        results['gt_ignore_flags'] = np.array([item['ignore_flag'] for item in instances], bool)
        if self.with_mask:
            crops = [decode_crop(to_rle(item.get('mask', []), height, width)) for item in instances]
            results['gt_masks'] = LazyMasks(crops, np.arange(height), np.arange(width))
        if self.with_stuff:
            # Pillow gives a palette image's indices, where mmdet's reader would give its colours.
            with Image.open(results['seg_map_path']) as stuff:
                results.update(gt_seg_map=np.array(stuff), ignore_index=255)
            if results['gt_seg_map'].shape != (height, width):
                raise UserError(f'{results["seg_map_path"]} must be one channel of {width}x{height} class numbers.')
        return results
