# COCO instances, with the paper's multi-scale training and random crops.


def resize(short_sides):
    return dict(type='RandomChoiceResize', scales=[(1333, side) for side in short_sides], keep_ratio=True)


data = dict(root='data/coco')
train_dataloader = dict(
    batch_size=2,
    num_workers=2,
    dataset=dict(
        type='DetectionFolder',
        skip_empty=True,
        pipeline=[
            dict(type='ReadImage'),
            dict(type='LoadObjects'),
            dict(type='RandomFlip', prob=0.5),
            dict(
                type='RandomChoice',
                transforms=[
                    [resize(range(480, 801, 32))],
                    [
                        resize([400, 500, 600]),
                        dict(
                            type='RandomCrop',
                            crop_type='absolute_range',
                            crop_size=(384, 600),
                            allow_negative_crop=True,
                        ),
                        resize(range(480, 801, 32)),
                    ],
                ],
            ),
            dict(type='PackDetInputs'),
        ],
    ),
)
val_dataloader = test_dataloader = dict(
    batch_size=1,
    num_workers=2,
    dataset=dict(
        type='DetectionFolder',
        pipeline=[
            dict(type='ReadImage'),
            dict(type='Resize', scale=(1333, 800), keep_ratio=True),
            dict(type='PackDetInputs'),
        ],
    ),
)
val_evaluator = test_evaluator = dict(type='DetectionMetric')
tta = dict(scales=[(1067, 640), (1333, 800), (1600, 960)], flip=True)
