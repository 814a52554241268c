"""The stock counterpart of a config: mmdet's or mmseg's own Swin, heads and loading, with the same settings."""

from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import torch
from mmengine.config import Config

from swin_dense.apis.build import build_model
from swin_dense.backbone import as_stock_swin
from swin_dense.config.tree import as_plain, sections
from swin_dense.engine.log import quieten_mmengine


def stock_config(config: Config) -> Config:
    config = Config(as_plain(config.to_dict()) | {'fast': False})
    config.model.pop('pretrained', None)
    if config.model.backbone.type == 'SwinDense':
        config.model.backbone = as_stock_swin(config.model.backbone)
    config.model.backbone.init_cfg = None
    if config.default_scope == 'mmdet':
        for step in sections(config.train_dataloader):
            if step.get('type') == 'LoadObjects':
                masks, stuff = step.pop('with_mask', True), step.pop('with_stuff', False)
                step.update(type='LoadAnnotations', with_mask=masks, with_seg=stuff, imdecode_backend='pillow')
    config.model.data_preprocessor.bgr_to_rgb = True
    for step in sections([config.train_dataloader, config.test_dataloader]):
        if step.get('type') == 'ReadImage':
            step.clear()
            step['type'] = 'LoadImageFromFile'
    return config


def save_random_weights(config: Config, path: Path) -> None:
    """Seeded weights in the stock layout, which both sides then load."""
    quieten_mmengine().setLevel('ERROR')
    torch.manual_seed(0)
    model = build_model(stock_config(config))
    with redirect_stdout(StringIO()):  # mmseg's Swin prints that it starts from scratch.
        model.init_weights()
    weights = model.state_dict()
    for name, value in weights.items():
        # Untrained scores are all below the threshold. Two favoured classes give the mask heads their full load.
        if name.endswith('fc_cls.bias'):
            value[:2] += 2.5
    torch.save(weights, path)
