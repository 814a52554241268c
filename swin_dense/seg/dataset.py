"""Label maps from a data folder, in the form that mmseg's transforms expect."""

from typing import Any

from mmcv.transforms import BaseTransform
from mmseg.registry import DATASETS, TRANSFORMS

from swin_dense.data.spec import Sample
from swin_dense.engine.dataset import DecodedFiles, FolderDataset


@DATASETS.register_module()
class SemanticFolder(FolderDataset):
    def labels(self, sample: Sample) -> dict[str, Any]:
        return {'seg_map_path': str(sample.mask_path)}

    def get_data_info(self, index: int) -> dict[str, Any]:
        return super().get_data_info(index) | {'label_mapping': self.spec.label_mapping}


@TRANSFORMS.register_module()
class LoadLabelMap(BaseTransform):
    """In place of mmseg's `LoadAnnotations`: reads the mask as the check of its folder understood it."""

    def __init__(self, cache_mb: int = 0) -> None:
        self.files = DecodedFiles(cache_mb)

    def transform(self, results: dict) -> dict:
        labels = self.files.read(results['seg_map_path'], results.pop('label_mapping').read)
        results.update(gt_seg_map=labels, seg_fields=['gt_seg_map'])
        return results
