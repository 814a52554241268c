# ADE20K at 512x512.
data = dict(root='data/ade/ADEChallengeData2016')
train_dataloader = dict(
    batch_size=2,
    num_workers=4,
    dataset=dict(
        type='SemanticFolder',
        pipeline=[
            dict(type='ReadImage'),
            dict(type='LoadLabelMap'),
            dict(type='RandomResize', scale=(2048, 512), ratio_range=(0.5, 2.0), keep_ratio=True),
            dict(type='RandomCrop', crop_size=(512, 512), cat_max_ratio=0.75),
            dict(type='RandomFlip', prob=0.5),
            dict(type='PhotoMetricDistortion'),
            dict(type='PackSegInputs'),
        ],
    ),
)
val_dataloader = test_dataloader = dict(
    batch_size=1,
    num_workers=2,
    dataset=dict(
        type='SemanticFolder',
        pipeline=[
            dict(type='ReadImage'),
            dict(type='Resize', scale=(2048, 512), keep_ratio=True),
            dict(type='PackSegInputs'),
        ],
    ),
)
val_evaluator = test_evaluator = dict(type='SemanticMetric')
# 0.5 to 1.75 times the test size, as in the official code. mmseg scales the image's own size instead.
tta = dict(scales=[(4 * side, side) for side in range(256, 897, 128)], flip=True)
