# COCO for HTC++: InstaBoost, stuff maps, and short sides from 400 to 1400.
_base_ = 'coco.py'

train_dataloader = dict(
    dataset=dict(
        pipeline=[
            dict(type='ReadImage'),
            dict(type='PasteJitter'),
            dict(type='LoadObjects', with_stuff=True),
            dict(type='RandomResize', scale=[(1600, 400), (1600, 1400)], keep_ratio=True),
            dict(type='RandomFlip', prob=0.5),
            dict(type='PackDetInputs'),
        ]
    )
)
val_dataloader = test_dataloader = dict(
    dataset=dict(
        pipeline=[
            dict(type='ReadImage'),
            dict(type='Resize', scale=(1600, 1400), keep_ratio=True),
            dict(type='PackDetInputs'),
        ]
    )
)
tta = dict(scales=[(1600, 1000), (1600, 1400), (1800, 1200), (1800, 1600)], flip=True)
