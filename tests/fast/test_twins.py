"""Stock configs get the fast twins, and behave as they do without them."""

import copy

import numpy as np
import pytest
import torch
from mmengine.optim import build_optim_wrapper
from mmengine.registry import DefaultScope

from swin_dense import UserError, load_weights
from swin_dense.apis.build import build_model
from swin_dense.apis.choices import describe_choices
from swin_dense.apis.train import train
from swin_dense.backbone import SwinDense, as_stock_swin
from swin_dense.config.read import read_config
from swin_dense.config.tree import sections
from swin_dense.config.write import write_config
from swin_dense.engine.param_groups import optimiser_settings
from swin_dense.fast.layers import Twin
from swin_dense.fast.twins import TWINS, stock_name, stock_named, with_twins
from swin_dense.weights.layouts import openmmlab_name
from tests.helpers import assert_near
from tests.reduced import reduced_config
from tests.stock import narrowed, stock_config
from tests.test_configs import batch
from tests.twins import plain, steady

UPERNET = 'mmseg::swin/swin-tiny-patch4-window7-in1k-pre_upernet_8xb2-160k_ade20k-512x512.py'


def built(config):
    return {part.key.removeprefix('model.'): (part.built, part.reason) for part in with_twins(config)[1]}


def on_swin(name, **settings):
    """One of mmdet's ResNet configs, on a narrow stock Swin and with 12 RoIs."""
    config, donor = stock_config(name), narrowed('mask_rcnn').model
    config.model.backbone, config.model.neck.in_channels = donor.backbone, donor.neck.in_channels
    for section in sections(config.model):
        section.update(dict.fromkeys(section.keys() & {'num', 'max_per_img'}, 12))
    config.merge_from_dict(settings)
    return config


@pytest.mark.parametrize('name', ['mask_rcnn', UPERNET])
def test_stock_configs_get_all_that_ours_get_and_stay_as_written(name):
    config = stock_config(name)
    before, ours = (
        config.to_dict(),
        reduced_config('upernet_swin_t_ade20k' if name == UPERNET else 'mask_rcnn_swin_t_coco'),
    )
    assert [kind for kind, _ in sorted(built(config).values())] == [kind for kind, _ in sorted(built(ours).values())]
    assert built(config)['backbone'][0] == 'SwinDense'
    assert config.to_dict() == before


def test_names_are_related_by_the_table_alone():
    assert [stock_name(name) for name in ('FasterRCNN', 'FastRCNN', 'mmdet.FastFPN')] == [
        'FasterRCNN',
        'FastRCNN',
        'mmdet.FPN',
    ]
    config = reduced_config('htcpp_swin_b_coco')
    assert stock_named(with_twins(config)[0]) == config.model != with_twins(config)[0]


@pytest.mark.parametrize('scope', TWINS)
def test_each_twin_extends_its_stock_class(scope):
    from mmengine.registry import MODELS

    with_twins(stock_config('mask_rcnn' if scope == 'mmdet' else UPERNET))
    for stock, twin in list(TWINS[scope].items())[1:]:
        assert issubclass(MODELS.get(f'{scope}.{twin}'), MODELS.get(f'{scope}.{stock}'))


@pytest.mark.parametrize(
    ('neck', 'expected'),
    [
        (dict(type='FPN'), 'FPN'),
        (dict(type='mmdet.FPN'), 'mmdet.FastFPN'),
        (dict(type='FPN', _scope_='mmdet'), 'FastFPN'),
    ],
)
def test_a_name_is_read_in_its_scope(neck, expected):
    config = narrowed(UPERNET)
    config.model.neck = neck | dict(in_channels=[8, 16, 32, 64], out_channels=8, num_outs=4)
    assert built(config)['neck'][0] == expected
    assert isinstance(build_model(config).neck, Twin) == ('Fast' in expected)


@pytest.mark.parametrize(
    ('key', 'value', 'named'),
    [
        ('model.backbone.drop_rate', 0.1, 'drop_rate'),
        ('model.backbone.norm_cfg', dict(type='LN', eps=1e-6), 'norm_cfg'),
        ('model.backbone.use_abs_pos_embed', True, 'absolute'),
        ('model.backbone.windowsize', 7, 'windowsize'),
        ('model.backbone.init_cfg.type', 'Kaiming', 'init_cfg'),
        ('optim_wrapper.constructor', 'LearningRateDecayOptimizerConstructor', 'LearningRateDecay'),
        ('activation_checkpointing', ['backbone.stages.2'], 'activation_checkpointing'),
    ],
)
def test_the_stock_swin_stays_where_it_is_not_covered(key, value, named):
    config = stock_config('mask_rcnn')
    config.merge_from_dict({key: value})
    kind, reason = built(config)['backbone']
    assert kind == 'SwinTransformer' and named in reason
    assert built(config)['neck'][0] == 'FastFPN'


def test_first_weights_carry_over():
    config = narrowed('mask_rcnn')
    config.model.backbone.init_cfg = dict(type='Pretrained', checkpoint='a.pth')
    assert build_model(config).backbone.pretrained == 'a.pth'


def test_fast_false_also_turns_off_the_twins_that_a_config_names():
    config = reduced_config('cascade_swin_t_coco')
    config.model = with_twins(config)[0]
    assert isinstance(build_model(config).neck, Twin)
    model = build_model(plain(config))
    assert not any(isinstance(module, Twin) for module in model.modules())
    assert {choice.path for choice in model.backbone.choices(torch.empty(0))} == {'plain'}
    config.fast = 'no'
    with pytest.raises(UserError, match='fast must be'):
        build_model(config)


@pytest.mark.parametrize(
    'name',
    [
        'mmdet::swin/mask-rcnn_swin-t-p4-w7_fpn_1x_coco.py',
        'mmdet::retinanet/retinanet_r50_fpn_1x_coco.py',
        # These call `.view` on what the twins give them.
        'mmdet::double_heads/dh-faster-rcnn_r50_fpn_1x_coco.py',
        'mmdet::ms_rcnn/ms-rcnn_r50_fpn_1x_coco.py',
        'mmdet::point_rend/point-rend_r50-caffe_fpn_ms-1x_coco.py',
    ],
)
def test_weights_load_either_way_and_a_deep_copy_gives_the_stock_losses(name):
    config = on_swin(name, **{'model.backbone.drop_path_rate': 0})
    stock, ours, again = steady(build_model(plain(config))), build_model(config), build_model(plain(config))
    assert isinstance(ours.backbone, SwinDense) and not isinstance(stock.backbone, SwinDense)
    load_weights(ours, stock.state_dict(), 'exact')
    load_weights(again, ours.state_dict(), 'exact')
    assert all(map(torch.equal, again.state_dict().values(), stock.state_dict().values()))
    losses = []
    for model in (copy.deepcopy(ours), stock):
        torch.manual_seed(0)
        np.random.seed(0)
        losses.append(model.parse_losses(model(**model.data_preprocessor(batch('mmdet'), True), mode='loss'))[1])
    for key, value in losses[1].items():
        assert_near(losses[0][key], value, 1e-3)


@torch.no_grad()
def test_full_outputs_have_the_stock_form():
    detector, segmenter = (
        steady(build_model(reduced_config(name), full_outputs=True)).eval()
        for name in ('mask_rcnn_swin_t_coco', 'upernet_swin_t_ade20k')
    )
    masks = detector.test_step(batch('mmdet'))[0].pred_instances.masks
    assert masks.dtype == torch.bool and len(masks)
    assert len(segmenter.test_step(batch('mmseg'))[0].seg_logits.data) == 3


@pytest.mark.parametrize('named', [False, True])
@pytest.mark.parametrize('name', ['mask_rcnn', 'mask2former', 'seg_mask2former'])
def test_each_parameter_learns_as_under_the_stock_backbone(name, named):
    def settings(config, wrapper):
        model = build_model(config)
        with DefaultScope.overwrite_default_scope(config.default_scope):
            groups = build_optim_wrapper(model, wrapper).optimizer.param_groups
        found = {weight: (group['lr'], group['weight_decay']) for group in groups for weight in group['params']}
        rename = openmmlab_name if isinstance(model.backbone, SwinDense) else str
        return {rename(key): found[weight] for key, weight in model.backbone.named_parameters()}, len(groups)

    config = narrowed(name)
    config.optim_wrapper.paramwise_cfg.custom_keys['patch_embed.projection'] = dict(lr_mult=0.3)
    expected, _ = settings(plain(config), config.optim_wrapper)
    if named:
        config.model.backbone.type = 'SwinDense'
    found, groups = settings(config, optimiser_settings(config))
    assert found == expected and len(set(expected.values())) > 2
    assert groups < 10


@pytest.mark.parametrize('name', ['mask_rcnn', 'retinanet', 'dino', 'mask2former', 'seg_mask2former'])
def test_any_head_keeps_losses_and_boxes_in_float32(name):
    config = narrowed(name)
    for section in sections(config.model):
        section.update(dict.fromkeys(section.keys() & {'score_thr'}, 0) | dict.fromkeys(section.keys() & {'num'}, 12))
        section.update(dict.fromkeys(section.keys() & {'num_points'} if 'oversample_ratio' in section else (), 50))
        if section.get('type') in ('BatchFixedSizePad', 'SegDataPreProcessor'):  # Some CPUs only emulate bf16.
            section['size'] = (96, 128)
    torch.manual_seed(0)
    model = copy.deepcopy(build_model(config))
    model.init_weights()
    with torch.autocast('cpu', torch.bfloat16), torch.no_grad():
        terms = model.parse_losses(model(**model.data_preprocessor(batch(config.default_scope), True), mode='loss'))[1]
        prediction = model.eval().test_step(batch(config.default_scope))[0]
    assert {value.dtype for value in terms.values()} == {torch.float32}
    if config.default_scope == 'mmdet':
        boxes = prediction.pred_instances.bboxes
        assert boxes.dtype == torch.float32 and len(boxes)
        assert name == 'mask2former' or (boxes != boxes.bfloat16()).any()  # whose boxes are those of its masks
    choices = [x for module in model.modules() if isinstance(module, Twin) for x in module.choices(torch.empty(0))]
    assert not any('hook' in choice.reason for choice in choices)


@pytest.mark.parametrize('fast', [True, False])
def test_class_weights_from_a_file_with_ignored_pixels(tmp_path, fast):
    np.save(tmp_path / 'weights.npy', [1.0, 5.0, 2.0])
    config = reduced_config('upernet_swin_t_ade20k')
    config.merge_from_dict({'fast': fast, 'model.decode_head.loss_decode.class_weight': str(tmp_path / 'weights.npy')})
    samples, logits = batch('mmseg')['data_samples'], torch.randn(2, 3, *batch('mmseg')['inputs'][0].shape[1:])
    samples[0].gt_sem_seg.data[:, :9] = 255
    labels = torch.cat([sample.gt_sem_seg.data for sample in samples])
    expected = torch.nn.functional.cross_entropy(logits, labels, torch.tensor([1.0, 5, 2]), ignore_index=255)
    assert_near(build_model(config).decode_head.loss_by_feat(logits, samples)['loss_ce'], expected)


def test_doctor_gives_each_class_and_path_with_its_reason():
    config = on_swin('mmdet::ms_rcnn/ms-rcnn_r50_fpn_1x_coco.py', **{'model.rpn_head.num_convs': 2})
    lines = [' '.join(line.split()) for line in describe_choices(config, torch.device('cpu'))]
    for line in (
        'model.backbone SwinTransformer -> SwinDense the twin covers it',
        'model.roi_head MaskScoringRoIHead it has no twin',
        'model.backbone Swin blocks chunked on a CPU',
        'model.roi_head.bbox_roi_extractor RoIAlign cpu tuned for a CPU',
        'model.rpn_head RPN layers plain the fast paths do not cover these settings',
    ):
        assert line in lines
    assert 'MaskIoUHead' in lines[-1]


def test_a_run_on_a_stock_swin_resumes_only_with_the_same_backbone(tiny, tmp_path):
    config = read_config(tiny['seg']['config'])
    config.model.backbone = as_stock_swin(config.model.backbone)
    write_config(config, tmp_path / 'stock.py')
    options = dict(config=tmp_path / 'stock.py', data=tiny['seg']['data'], work_dir=tmp_path / 'run', resume=True)
    train(iters=1, **options)
    with pytest.raises(UserError, match='other settings: fast'):
        train(iters=2, cfg_options={'fast': False}, **options)
