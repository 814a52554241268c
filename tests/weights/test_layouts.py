"""Each library's own Swin is the reference: its weights must give its features in our backbone."""

import re

import pytest
import torch
from torch.nn.functional import layer_norm
from torchvision.models import swin_transformer as torchvision_swin

from swin_dense import UserError, load_weights
from tests.weights.helpers import DEPTHS, HEADS, WIDTH, backbone, picture, randomise

pytestmark = pytest.mark.usefixtures('no_gradients')

# At this size the last map is 2 x 2 windows, where all the libraries pad and shift alike.
SIDE = 256


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


def assert_features(checkpoint, layout, image, expected, **options):
    model = backbone(**options)
    assert load_weights(model, checkpoint).layout == layout
    torch.testing.assert_close(list(model(image)), list(expected), atol=1e-4, rtol=1e-4)


def normalised(grids):
    """What fresh output norms make of a classifier's B,H,W,C maps."""
    return [layer_norm(grid, grid.shape[-1:]).permute(0, 3, 1, 2) for grid in grids]


def mmdet_swin(**options):
    from mmdet.models.backbones import SwinTransformer

    return randomise(SwinTransformer(embed_dims=WIDTH, depths=DEPTHS, num_heads=HEADS, window_size=4, **options))


@pytest.mark.parametrize('prefix', ['', 'backbone.', 'module.backbone.'])
def test_mmdet(prefix):
    reference, image = mmdet_swin(), picture(70, 93)
    assert_features(reference.state_dict(prefix=prefix), 'OpenMMLab', image, reference(image))


def test_mmseg_with_an_absolute_embedding():
    from mmseg.models.backbones import SwinTransformer

    options = dict(use_abs_pos_embed=True, pretrain_img_size=64)
    reference = randomise(SwinTransformer(embed_dims=WIDTH, depths=DEPTHS, num_heads=HEADS, window_size=4, **options))
    image = picture(64, 64)
    assert_features(reference.state_dict(), 'OpenMMLab', image, reference(image), **options)


def test_mmpretrain_final_norm_stays_out_of_a_dense_backbone():
    stored = mmdet_swin(out_indices=(3,)).state_dict(prefix='backbone.')
    stored |= {'head.fc.weight': torch.ones(5, 8 * WIDTH), 'head.fc.bias': torch.ones(5)}
    model = backbone()
    assert 'norm3.weight' in load_weights(model, stored).reset
    assert model.norm3.weight.eq(1).all()


@pytest.mark.parametrize('layout', ['timm', 'official'])
def test_timm_and_the_official_classifier(layout):
    timm_swin = pytest.importorskip('timm.models.swin_transformer')
    reference = randomise(
        timm_swin.SwinTransformer(SIDE, embed_dim=WIDTH, depths=DEPTHS, num_heads=HEADS, window_size=4)
    )
    stored = reference.state_dict()
    if layout == 'official':
        old_names = {f'layers.{stage + 1}.down': f'layers.{stage}.down' for stage in range(3)} | {'head.fc': 'head'}
        stored = {re.sub('|'.join(old_names), lambda match: old_names[match[0]], k): v for k, v in stored.items()}
        stored = {'model': stored | {'layers.0.blocks.1.attn_mask': torch.zeros(256, 16, 16)}}
    image = picture(SIDE, SIDE)
    grids = reference.forward_intermediates(image, intermediates_only=True)
    assert_features(stored, layout, image, normalised(grid.permute(0, 2, 3, 1) for grid in grids))


def test_torchvision():
    reference = randomise(torchvision_swin.SwinTransformer([4, 4], WIDTH, DEPTHS, HEADS, [4, 4]))
    image = picture(SIDE, SIDE)
    grids = [reference.features[:end](image) for end in (2, 4, 6, 8)]
    assert_features(reference.state_dict(), 'torchvision', image, normalised(grids))


@pytest.mark.parametrize('saved', [False, True])
def test_transformers_backbone(tmp_path, saved):
    transformers = pytest.importorskip('transformers')
    config = transformers.SwinConfig(
        embed_dim=WIDTH, depths=DEPTHS, num_heads=HEADS, window_size=4, out_indices=[1, 2, 3, 4]
    )
    reference, image = randomise(transformers.SwinBackbone(config)), picture(70, 93)
    reference.save_pretrained(tmp_path)
    assert_features(tmp_path if saved else reference.state_dict(), 'transformers', image, reference(image).feature_maps)


def test_swin_v2_is_named():
    reference = torchvision_swin.SwinTransformer(
        [4, 4], WIDTH, DEPTHS, HEADS, [4, 4], block=torchvision_swin.SwinTransformerBlockV2
    )
    with pytest.raises(UserError, match=r'Swin V2 .*logit_scale'):
        load_weights(backbone(), reference.state_dict())
