"""The published checkpoints, by name. Standard library only."""

import re
from dataclasses import dataclass

from swin_dense.errors import UserError


@dataclass(frozen=True)
class Entry:
    """A published checkpoint and the shipped config that it fits."""

    name: str
    config: str
    publisher: str
    # As published: box / mask AP on COCO val, or single-scale / multi-scale mIoU on ADE20K val.
    scores: tuple[float, float]
    url: str


def _official(name: str, scores: tuple[float, float], file: str) -> Entry:
    url = f'https://github.com/SwinTransformer/storage/releases/download/{file}.pth'
    return Entry(name, name, 'Swin authors', scores, url)


def _openmmlab(name: str, scores: tuple[float, float], stem: str, suffix: str) -> Entry:
    project = 'mmdetection/v2.0' if '_coco' in name else 'mmsegmentation/v0.5'
    url = f'https://download.openmmlab.com/{project}/swin/{stem}/{stem}_{suffix}.pth'
    return Entry(name, name.removesuffix('_mm'), 'OpenMMLab', scores, url)


# fmt: off
MODELS = {model.name: model for model in (
    _official('mask_rcnn_swin_t_1x_coco', (43.7, 39.8), 'v1.0.3/mask_rcnn_swin_tiny_patch4_window7_1x'),
    _official('mask_rcnn_swin_t_coco', (46.0, 41.6), 'v1.0.2/mask_rcnn_swin_tiny_patch4_window7'),
    _official('mask_rcnn_swin_s_coco', (48.5, 43.3), 'v1.0.2/mask_rcnn_swin_small_patch4_window7'),
    _official('cascade_swin_t_1x_coco', (48.1, 41.7), 'v1.0.3/cascade_mask_rcnn_swin_tiny_patch4_window7_1x'),
    _official('cascade_swin_t_coco', (50.4, 43.7), 'v1.0.2/cascade_mask_rcnn_swin_tiny_patch4_window7'),
    _official('cascade_swin_s_coco', (51.9, 45.0), 'v1.0.2/cascade_mask_rcnn_swin_small_patch4_window7'),
    _official('cascade_swin_b_coco', (51.9, 45.0), 'v1.0.2/cascade_mask_rcnn_swin_base_patch4_window7'),
    _openmmlab('mask_rcnn_swin_t_1x_coco_mm', (42.7, 39.3),
               'mask_rcnn_swin-t-p4-w7_fpn_1x_coco', '20210902_120937-9d6b7cfa'),
    _openmmlab('mask_rcnn_swin_t_coco_mm', (46.0, 41.6),
               'mask_rcnn_swin-t-p4-w7_fpn_ms-crop-3x_coco', '20210906_131725-bacf6f7b'),
    _openmmlab('mask_rcnn_swin_s_coco_mm', (48.2, 43.2),
               'mask_rcnn_swin-s-p4-w7_fpn_fp16_ms-crop-3x_coco', '20210903_104808-b92c91f1'),
    _official('upernet_swin_t_ade20k', (44.51, 45.81), 'v1.0.1/upernet_swin_tiny_patch4_window7_512x512'),
    _official('upernet_swin_s_ade20k', (47.64, 49.47), 'v1.0.1/upernet_swin_small_patch4_window7_512x512'),
    _official('upernet_swin_b_1k_ade20k', (48.13, 49.72), 'v1.0.1/upernet_swin_base_patch4_window7_512x512'),
    _openmmlab('upernet_swin_t_ade20k_mm', (44.41, 45.79),
               'upernet_swin_tiny_patch4_window7_512x512_160k_ade20k_pretrain_224x224_1K', '20210531_112542-e380ad3e'),
    _openmmlab('upernet_swin_s_ade20k_mm', (47.72, 49.24),
               'upernet_swin_small_patch4_window7_512x512_160k_ade20k_pretrain_224x224_1K', '20210526_192015-ee2fff1c'),
    _openmmlab('upernet_swin_b_1k_ade20k_mm', (47.99, 49.57),
               'upernet_swin_base_patch4_window7_512x512_160k_ade20k_pretrain_224x224_1K', '20210526_192340-593b0e13'),
    _openmmlab('upernet_swin_b_22k_ade20k', (50.13, 51.9),
               'upernet_swin_base_patch4_window7_512x512_160k_ade20k_pretrain_224x224_22K', '20210526_211650-762e2178'),
    _openmmlab('upernet_swin_b_w12_1k_ade20k', (48.35, 49.65),
               'upernet_swin_base_patch4_window12_512x512_160k_ade20k_pretrain_384x384_1K', '20210531_132020-05b22ea4'),
    _openmmlab('upernet_swin_b_w12_22k_ade20k', (50.76, 52.4),
               'upernet_swin_base_patch4_window12_512x512_160k_ade20k_pretrain_384x384_22K',
               '20210531_125459-429057bf'),
    _openmmlab('upernet_swin_l_22k_ade20k', (51.17, 52.99),
               'upernet_swin_large_patch4_window7_512x512_pretrain_224x224_22K_160k_ade20k',
               '20220318_015320-48d180dd'),
    _openmmlab('upernet_swin_l_w12_22k_ade20k', (52.25, 54.12),
               'upernet_swin_large_patch4_window12_512x512_pretrain_384x384_22K_160k_ade20k',
               '20220318_091743-9ba68901'),
)}
# fmt: on

# Rows of the paper whose weights were never released, each with the nearest model that was.
UNRELEASED = {
    'atss_swin_t_coco': 'mask_rcnn_swin_t_coco',
    'sparse_rcnn_swin_t_coco': 'mask_rcnn_swin_t_coco',
    'htcpp_swin_b_coco': 'cascade_swin_b_coco',
    'htcpp_swin_l_coco': 'cascade_swin_b_coco',
    'upernet_swin_b_ade20k': 'upernet_swin_b_22k_ade20k',
    'upernet_swin_l_ade20k': 'upernet_swin_l_22k_ade20k',
}


def published_hash(url: str) -> str:
    """How the file's SHA-256 begins, where its publisher ends the name in that. The Swin authors publish none."""
    known = url.startswith('https://download.openmmlab.com/') or any(url == model.url for model in MODELS.values())
    found = re.search(r'-([0-9a-f]{8})\.pth$', url)
    return found[1] if known and found else ''


IMAGENET_NAMES = ('imagenet', 'imagenet1k', 'imagenet22k')
_IMAGENET_WINDOWS = {'tiny': (7,), 'small': (7,), 'base': (7, 12), 'large': (7, 12)}


def imagenet_source(arch: str, window_size: int, dataset: str = 'imagenet') -> str:
    """The hub address of the authors' ImageNet weights with the window nearest to `window_size`.

    'imagenet' means ImageNet-1K where that was published, and ImageNet-22K otherwise (Swin-L).
    """
    if dataset not in IMAGENET_NAMES:
        raise UserError(f'Unknown pre-training data {dataset!r}. Choose from {", ".join(IMAGENET_NAMES)}.')
    if arch not in _IMAGENET_WINDOWS:
        raise UserError(
            f'No ImageNet weights exist for arch={arch!r}. Choose from {", ".join(_IMAGENET_WINDOWS)}, '
            'or set `pretrained` to a checkpoint or to None.'
        )
    if (arch, dataset) == ('large', 'imagenet1k'):
        raise UserError("Swin-L was published for ImageNet-22K only. Use pretrained='imagenet22k'.")
    window = min(_IMAGENET_WINDOWS[arch], key=lambda published: abs(published - window_size))
    tag = 'ms_in22k' if dataset == 'imagenet22k' or arch == 'large' else 'ms_in1k'
    return f'hf://timm/swin_{arch}_patch4_window{window}_{window * 32}.{tag}'
