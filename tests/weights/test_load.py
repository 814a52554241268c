import logging
import random

import pytest
import torch
from torch import nn
from torch.nn.functional import interpolate
from torchvision.models import resnet18

from swin_dense import UserError, load_weights
from tests.weights.helpers import backbone, picture, randomise, snapshot

TABLE = 'layers.1.blocks.0.attn.relative_position_bias_table'


def imagenet_file(**options):
    stored = {key: value for key, value in snapshot(randomise(backbone(**options))).items() if key[:4] != 'norm'}
    return stored | {'norm.weight': torch.rand(64), 'norm.bias': torch.rand(64), 'head.weight': torch.rand(9, 64)}


def detector(classes=3, masks=True, **options):
    """The names of a two-stage detector, without its arithmetic."""
    heads = dict(bbox_head=nn.ModuleDict(dict(shared=nn.Linear(4, 4), fc_cls=nn.Linear(4, classes + 1))))
    if masks:
        heads['mask_head'] = nn.ModuleDict(dict(conv_logits=nn.Conv2d(4, classes, 1)))
    return nn.ModuleDict(dict(backbone=backbone(**options), roi_head=nn.ModuleDict(heads)))


def assert_refused(model, stored, message, mode='auto'):
    before = snapshot(model)
    with pytest.raises(UserError, match=message):
        load_weights(model, stored, mode)
    torch.testing.assert_close(snapshot(model), before, atol=0, rtol=0)


def test_imagenet_weights_leave_only_the_output_norms_and_say_so(capsys, monkeypatch):
    logger = logging.getLogger('swin_dense')
    monkeypatch.setattr(logger, 'handlers', [])
    model = backbone()
    report = load_weights(model, imagenet_file())
    total = len(model.state_dict())
    assert capsys.readouterr().out == (
        f'Loaded {total - 8} of {total} weights from the state dict (official layout); '
        'left as initialised: norm0, norm1, norm2, norm3\n'
    )
    assert model.norm3.weight.eq(1).all()

    lines = []
    monkeypatch.setattr(logger, 'handlers', [logging.NullHandler()])
    monkeypatch.setattr(logger, 'info', lines.append)
    load_weights(model, imagenet_file())
    assert (lines, capsys.readouterr().out) == ([str(report)], '')


@pytest.mark.parametrize('mode', ['auto', 'exact', 'pretrained', 'finetune'])
def test_any_missing_backbone_weight_is_named(mode):
    model, stored = detector(), snapshot(randomise(detector()))
    keys = [key for key in stored if key.startswith(('backbone.layers', 'backbone.patch_embed'))]
    for missing in random.Random(0).sample(keys, 5):
        damaged = {key: value for key, value in stored.items() if key != missing}
        assert_refused(model, damaged, f'Missing from the file: .*{missing.removeprefix("backbone.")}', mode)


@pytest.mark.parametrize(
    ('options', 'message'),
    [
        (dict(depths=(2, 2, 4, 2)), r'Not in the model: layers\.2\.blocks\.2'),
        (dict(embed_dims=16), r'patch_embed\.proj\.weight \(file \(16, 3, 4, 4\), model \(8, 3, 4, 4\)\)'),
        (dict(num_heads=(2, 2, 4, 8)), 'relative_position_bias_table'),
        (dict(use_abs_pos_embed=True), 'Not in the model: absolute_pos_embed'),
    ],
)
def test_other_architectures(options, message):
    assert_refused(backbone(), imagenet_file(**options), message)


def test_a_backbone_takes_its_part_of_a_whole_model():
    source, model = randomise(detector()), backbone(out_indices=(1, 2, 3))
    load_weights(model, source.state_dict(), 'exact')
    torch.testing.assert_close(list(model(picture(40, 40))), list(source.backbone(picture(40, 40)))[1:])


@pytest.mark.parametrize('mode', ['auto', 'exact', 'finetune'])
def test_imagenet_weights_are_not_a_whole_model(mode):
    assert_refused(detector(), imagenet_file(), r'model\.backbone\.pretrained', mode)


def test_exact_refuses_to_resize():
    assert_refused(detector(window_size=7), detector().state_dict(), 'Of another shape: .*bias_table', 'exact')


def test_other_classes_need_finetuning():
    stored = randomise(detector(classes=5)).state_dict()
    assert_refused(detector(), stored, '--load-from')
    model = detector(masks=False)
    fresh = snapshot(model)
    report = load_weights(model, stored, 'finetune')
    assert str(report).endswith('left as initialised: roi_head.bbox_head.fc_cls; not used: roi_head.mask_head')
    for key, value in model.state_dict().items():
        assert torch.equal(value, fresh[key] if 'fc_cls' in key else stored[key])
    assert_refused(detector(), model.state_dict(), 'Missing from the file: roi_head.mask_head', 'finetune')


@pytest.mark.parametrize(('classes', 'reset'), [('abc', 0), ('acb', 4), ('xyz', 4), ('', 0)])
def test_finetuning_compares_class_names(classes, reset):
    stored = {'state_dict': detector().state_dict(), 'meta': {'CLASSES': ('a', 'b', 'c')}}
    assert len(load_weights(detector(), stored, 'finetune', classes=list(classes) or None).reset) == reset


def test_optional_weights_apply_to_pretraining_only():
    model = backbone(use_abs_pos_embed=True)
    stored = imagenet_file() | {'layers.0.blocks.0.attn.extra': torch.ones(1)}
    assert_refused(model, stored, 'absolute_pos_embed', 'pretrained')
    model.optional_weights = ('absolute_pos_embed', 'attn.extra')
    assert_refused(model, stored, 'absolute_pos_embed')
    line = str(load_weights(model, stored, 'pretrained'))
    assert 'left as initialised: absolute_pos_embed' in line
    assert line.endswith('not used: layers.0.blocks.0.attn.extra')


def test_resnet_names_load_as_they_are():
    source, model = resnet18(), nn.ModuleDict(dict(backbone=resnet18(), neck=nn.Linear(1, 1)))
    del model.backbone.fc
    stored = {key: value for key, value in source.state_dict().items() if 'num_batches' not in key}
    assert not load_weights(model, stored, 'pretrained').reset
    assert torch.equal(model.backbone.layer4[0].downsample[0].weight, source.layer4[0].downsample[0].weight)


@pytest.mark.parametrize('window', [2, 7, 12])
def test_bias_tables_are_resized_head_by_head(window):
    stored, model = imagenet_file(), backbone(window_size=window)
    assert 'resized: layers.*.blocks.*.attn.relative_position_bias_table' in str(load_weights(model, stored))
    for before, after in zip(stored[TABLE].T, model.state_dict()[TABLE].T, strict=True):
        expected = interpolate(before.reshape(1, 1, 7, 7), size=2 * window - 1, mode='bicubic')
        torch.testing.assert_close(after, expected.flatten())


def test_absolute_embedding_is_resized_from_tokens():
    stored = imagenet_file(use_abs_pos_embed=True, pretrain_img_size=32)
    grid = stored['absolute_pos_embed']
    stored['absolute_pos_embed'] = grid.flatten(2).transpose(1, 2)
    model = backbone(use_abs_pos_embed=True, pretrain_img_size=48)
    assert load_weights(model, stored).resized == ['absolute_pos_embed']
    torch.testing.assert_close(model.absolute_pos_embed.data, interpolate(grid, size=12, mode='bicubic'))


@pytest.mark.parametrize('channels', [1, 2, 4, 6, 13])
def test_a_grey_picture_gives_the_same_features_with_any_channel_count(channels):
    colour, other, grey = backbone(), backbone(in_channels=channels), picture(32, 32, channels=1)
    load_weights(colour, imagenet_file())
    load_weights(other, imagenet_file())
    expected = colour(grey.repeat(1, 3, 1, 1))
    torch.testing.assert_close(other(grey.repeat(1, channels, 1, 1)), expected, atol=1e-4, rtol=1e-4)
