"""The shipped configs at a width that a test can afford."""

from pathlib import Path

from mmengine import Config

CONFIGS = Path(__file__).parents[1] / 'configs'
_CHANNEL_KEYS = {
    'channels',
    'conv_out_channels',
    'fc_out_channels',
    'feat_channels',
    'feedforward_channels',
    'in_channels',
    'out_channels',
    'proposal_feature_channel',
}
_COUNT_KEYS = {'num', 'rois', 'max_per_img', 'num_proposals'}


def _reduce(node, classes):
    if isinstance(node, list):
        return [_reduce(item, classes) for item in node]
    if not isinstance(node, dict):
        return node
    node = {key: _reduce(value, classes) for key, value in node.items()}
    node |= {key: 64 for key in _CHANNEL_KEYS & node.keys() if isinstance(node[key], int)}
    node |= dict.fromkeys(_COUNT_KEYS & node.keys(), 12)
    if 'num_classes' in node and 'fusion_level' not in node:
        node['num_classes'] = classes
    if node.get('type') == 'SyncBN':
        node['type'] = 'BN'
    return node


def reduced_config(name, classes=3):
    """All heads 64 wide, 12 RoIs, and a backbone of widths 8 to 64 with no pretrained weights and no drop path."""
    config = Config.fromfile(next(CONFIGS.rglob(f'{name}.py')))
    config.model = _reduce(config.model.to_dict(), classes)
    model, widths = config.model, [8, 16, 32, 64]
    if model.backbone.type == 'ResNet':
        model.backbone.update(stem_channels=2, base_channels=2, init_cfg=None)
    else:
        model.backbone.update(embed_dims=8, depths=(2,) * 4, num_heads=(1, 1, 2, 2), drop_path_rate=0, pretrained=None)
    if 'decode_head' in model:
        model.data_preprocessor.size = (64, 96)
        model.get('auxiliary_head', {})['in_channels'] = widths[2]
    pyramid = model.get('neck') or model.decode_head
    (pyramid[-1] if isinstance(pyramid, list) else pyramid).in_channels = [
        widths[i] for i in model.backbone.out_indices
    ]
    return config


def _train_as_stock(config):
    """The lite model with mmdet's own heads and AdamW, as most configs have."""
    from swin_dense.config.tree import sections

    config.optim_wrapper.optimizer.update(type='AdamW', lr=1e-4, betas=(0.9, 0.999))
    keys, rate = config.optim_wrapper.paramwise_cfg.custom_keys, 8 if 'roi_head' in config.model else 20
    for name in [name for name in keys if 'lr_mult' in keys[name]]:
        keys.update({name: dict(lr_mult=rate)} if 'muon' in keys.pop(name) else {})
    config.param_scheduler = [
        dict(type='LinearLR', start_factor=0.01, by_epoch=False, begin=0, end=30),
        dict(type='CosineAnnealingLR', eta_min=0.0, by_epoch=False, begin=30, end=300),
    ]
    for loss in sections(config.model):
        loss.pop('power', None)
    del config.auto_scale_lr['enable']
    if 'roi_head' in config.model:
        stock = reduced_config('cascade_swin_t_coco').model
        stock.train_cfg.rpn.allowed_border, stock.train_cfg.rpn_proposal.nms_pre = -1, 1000
        config.model.train_cfg, config.model.rpn_head = stock.train_cfg, stock.rpn_head
        config.model.roi_head.type = 'CascadeRoIHead'
        for head in config.model.roi_head.bbox_head:
            head.loss_bbox.loss_weight = 20.0
        del config.model.roi_head.mask_head.loss_mask['loss_weight']


def write_tiny_config(name, folder, as_stock=True):
    """The reduced config as a file, with small images of varied sizes and with drop path."""
    from swin_dense.config.tree import sections
    from swin_dense.config.write import write_config

    config = reduced_config(name)
    if as_stock and name.endswith('_lite'):
        _train_as_stock(config)
    if 'drop_path_rate' in config.model.backbone:
        config.model.backbone.drop_path_rate = 0.1
    config.train_dataloader.num_workers = config.val_dataloader.num_workers = config.test_dataloader.num_workers = 0
    for step in sections(config.train_dataloader):
        if step.get('type') in ('Resize', 'RandomResize'):
            step.update(type='RandomResize', scale=(96, 64), ratio_range=(0.7, 1.3))
        elif step.get('type') == 'RandomCrop':
            step['crop_size'] = (64, 64)
    for loader in (config.val_dataloader, config.test_dataloader):
        loader.dataset.pipeline[1].scale = (120, 80)
    config.auto_scale_lr.base_batch_size = 2
    config.tta.scales = [(96, 64), (120, 80)]
    write_config(config, folder / f'{name}.py')
    return folder / f'{name}.py'
