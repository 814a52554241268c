# ADE20K at 640x640.
_base_ = 'ade20k.py'

train_dataloader = dict(
    dataset=dict(
        pipeline=[
            dict(type='ReadImage'),
            dict(type='LoadLabelMap'),
            dict(type='RandomResize', scale=(2560, 640), ratio_range=(0.5, 2.0), keep_ratio=True),
            dict(type='RandomCrop', crop_size=(640, 640), cat_max_ratio=0.75),
            dict(type='RandomFlip', prob=0.5),
            dict(type='PhotoMetricDistortion'),
            dict(type='PackSegInputs'),
        ]
    )
)
val_dataloader = test_dataloader = dict(
    dataset=dict(
        pipeline=[
            dict(type='ReadImage'),
            dict(type='Resize', scale=(2560, 640), keep_ratio=True),
            dict(type='PackSegInputs'),
        ]
    )
)
tta = dict(scales=[(4 * side, side) for side in range(320, 1121, 160)], flip=True)
