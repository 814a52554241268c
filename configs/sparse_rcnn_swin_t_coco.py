# Sparse R-CNN, Swin-T, 36 epochs (Table 2a). The gradient clipping is from mmdet's Sparse R-CNN.
_base_ = [
    '_base_/models/sparse_rcnn.py',
    '_base_/datasets/coco_boxes.py',
    '_base_/schedules/coco_3x.py',
    '_base_/runtime_det.py',
]

optim_wrapper = dict(clip_grad=dict(max_norm=1, norm_type=2))
