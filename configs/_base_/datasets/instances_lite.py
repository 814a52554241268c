# Small inputs, loaded in the main process.
_base_ = 'coco.py'

train_dataloader = dict(
    num_workers=0,
    dataset=dict(
        skip_empty=False,
        pipeline=[
            dict(type='ReadImage'),
            dict(type='LoadObjects'),
            dict(type='Resize', scale=(448, 320), keep_ratio=True),
            dict(type='RandomFlip', prob=0.5),
            dict(type='PackDetInputs'),
        ],
    ),
)
# Testing a little larger than training places boxes more exactly.
val_dataloader = test_dataloader = dict(
    num_workers=0,
    dataset=dict(
        pipeline=[
            dict(type='ReadImage'),
            dict(type='Resize', scale=(538, 384), keep_ratio=True),
            dict(type='PackDetInputs'),
        ]
    ),
)
tta = dict(scales=[(448, 320), (538, 384), (627, 448)], flip=True)
