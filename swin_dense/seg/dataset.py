"""Label maps from a data folder, in the form that mmseg's transforms expect."""

from typing import Any

from mmcv.transforms import BaseTransform
from mmseg.registry import DATASETS, TRANSFORMS

from swin_dense.data.spec import Sample
from swin_dense.engine.dataset import FolderDataset


@DATASETS.register_module()
class SemanticFolder(FolderDataset):
    def labels(self, sample: Sample) -> dict[str, Any]:
        return {'seg_map_path': str(sample.mask_path)}

    def get_data_info(self, index: int) -> dict[str, Any]:
        return super().get_data_info(index) | {'label_mapping': self.spec.label_mapping}


@TRANSFORMS.register_module()
class LoadLabelMap(BaseTransform):
    """In place of mmseg's `LoadAnnotations`: reads the mask as the check of its folder understood it."""

    def transform(self, results: dict) -> dict:
        results.update(gt_seg_map=results.pop('label_mapping').read(results['seg_map_path']), seg_fields=['gt_seg_map'])
        return results
