# Small inputs, loaded in the main process, with augmentation mild enough for a few hundred steps.
_base_ = 'ade20k.py'

train_dataloader = dict(
    num_workers=0,
    dataset=dict(
        pipeline=[
            dict(type='ReadImage'),
            dict(type='LoadLabelMap'),
            dict(type='RandomResize', scale=(1440, 360), ratio_range=(0.8, 1.25), keep_ratio=True),
            dict(type='RandomCrop', crop_size=(320, 320), cat_max_ratio=0.75),
            dict(type='RandomFlip', prob=0.5),
            dict(type='PackSegInputs'),
        ]
    ),
)
val_dataloader = test_dataloader = dict(
    num_workers=0,
    dataset=dict(
        pipeline=[
            dict(type='ReadImage'),
            dict(type='Resize', scale=(1440, 360), keep_ratio=True),
            dict(type='PackSegInputs'),
        ]
    ),
)
tta = dict(scales=[(4 * side, side) for side in (288, 360, 450)], flip=True)
