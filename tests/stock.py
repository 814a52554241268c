"""mmdet's and mmseg's own configs on a narrow Swin, with few layers and small images."""

from importlib.util import find_spec
from pathlib import Path

from mmengine import Config

from swin_dense.config.tree import sections

STOCK = {
    'mask_rcnn': 'mmdet::swin/mask-rcnn_swin-t-p4-w7_fpn_1x_coco.py',
    'retinanet': 'mmdet::swin/retinanet_swin-t-p4-w7_fpn_1x_coco.py',
    'dino': 'mmdet::dino/dino-5scale_swin-l_8xb2-12e_coco.py',
    'mask2former': 'mmdet::mask2former/mask2former_swin-t-p4-w7-224_8xb2-lsj-50e_coco.py',
    'seg_mask2former': 'mmseg::mask2former/mask2former_swin-t_8xb2-160k_ade20k-512x512.py',
    'knet': 'mmseg::knet/knet-s3_swin-t_upernet_8xb2-adamw-80k_ade20k-512x512.py',
}


def stock_config(name):
    library, _, path = STOCK.get(name, name).partition('::')
    return Config.fromfile(Path(find_spec(library).origin).parent / '.mim' / 'configs' / path)


def narrowed(name):
    config = stock_config(name)
    model, width = config.model, config.model.backbone.embed_dims
    model.pop('pretrained', None)
    model.backbone.update(embed_dims=8, depths=(2,) * 4, num_heads=(1, 1, 2, 2), init_cfg=None)
    for section in sections(model):
        if isinstance(section.get('in_channels'), list):
            section['in_channels'] = [channels * 8 // width for channels in section['in_channels']]
        for key, most in dict(num_layers=2, num_queries=40, max_per_img=20, max_per_image=20).items():
            if key in section:
                section[key] = min(section[key], most)
    for step in sections([config.test_dataloader, config.test_pipeline]):
        if step.get('type') == 'Resize':
            step['scale'] = (160, 96)
    return config
