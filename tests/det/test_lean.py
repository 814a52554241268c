import numpy as np
import pytest
import torch
from mmengine import Config, DefaultScope
from mmengine.structures import InstanceData

from swin_dense import load
from swin_dense.apis.build import build_model
from swin_dense.apis.evaluate import evaluate
from swin_dense.apis.export import export
from swin_dense.apis.train import train
from swin_dense.det.lean import nearest_anchors, rarity
from tests.helpers import randomise
from tests.reduced import reduced_config, write_tiny_config
from tests.test_configs import batch


@pytest.mark.parametrize('seed', range(5))
def test_each_anchor_goes_to_the_nearest_object_that_claims_it(seed):
    def boxes(count):
        corners = 100 * torch.rand(count, 2)
        return torch.cat([corners, corners + 2 ** (6 * torch.rand(count, 2))], 1)

    def distance(anchor, box):
        (anchor_sides, sides), offset = (x[2:] - x[:2] for x in (anchor, box)), (anchor - box).reshape(2, 2).mean(0)
        return np.sum((offset / sides) ** 2 + 0.15 * np.log(anchor_sides / sides) ** 2)

    torch.manual_seed(seed)
    anchors, objects, claims = boxes(60), boxes(8), {}
    for number, box in enumerate(objects.numpy()):
        for far, place in sorted((distance(anchor, box), place) for place, anchor in enumerate(anchors.numpy()))[:4]:
            claims[place] = min(claims.get(place, (np.inf,)), (far, number))
    found = dict(zip(*(x.tolist() for x in nearest_anchors(anchors, objects, 4)), strict=True))
    assert found == {place: number for place, (_, number) in claims.items()}


def test_a_rare_class_weighs_more_and_the_total_stays():
    weights = rarity(torch.tensor([7] * 32 + [2]))
    assert weights.sum() == pytest.approx(33) and weights[-1] / weights[0] == pytest.approx(8)
    torch.testing.assert_close(rarity(torch.tensor([0, 3, 3, 0])), torch.ones(4))


def test_proposals_learn_more_from_an_object_whose_class_is_rare_in_its_image():
    with DefaultScope.overwrite_default_scope('mmdet'):
        head = build_model(reduced_config('cascade_swin_t_lean')).rpn_head
    corners = torch.tensor([[10.0, 10], [90, 10], [10, 90], [90, 90]])

    def pulls(labels):
        """On the boxes in the image's top left and bottom right quarters."""
        sides = [40, 20, 10, 5, 3]
        deltas = [torch.zeros(1, 4, side, side, requires_grad=True) for side in sides]
        image = InstanceData(bboxes=torch.cat([corners, corners + 18], 1), labels=torch.tensor(labels))
        losses = head.loss_by_feat([torch.zeros(1, 1, side, side) for side in sides], deltas, [image], [{}])
        pull = torch.autograd.grad(losses['loss_rpn_bbox'], deltas[0])[0].abs()
        return pull[..., :20, :20].sum().item(), pull[..., 20:, 20:].sum().item()

    (first, last), (common, rare) = pulls([0, 0, 0, 0]), pulls([0, 0, 0, 1])
    assert first == pytest.approx(last, rel=1e-3) and rare / common == pytest.approx(3**0.6, rel=1e-3)


@pytest.mark.parametrize('name', ['cascade_swin_t_lite', 'cascade_swin_t_lean'])
@pytest.mark.parametrize('empty', [0, 1, 2])
def test_the_twins_give_the_same_losses_also_on_images_without_objects(name, empty):
    losses = []
    for fast in (True, False):
        config, data = reduced_config(name), batch('mmdet')
        config.fast, data['inputs'] = fast, [torch.arange(3 * 64 * 96).view(3, 64, 96).byte()] * 2
        for sample in data['data_samples'][:empty]:
            sample.gt_instances = InstanceData(**{key: value[:0] for key, value in sample.gt_instances.items()})
        with DefaultScope.overwrite_default_scope('mmdet'):
            model = randomise(build_model(config)).train()
        torch.manual_seed(0)
        loss, terms = model.parse_losses(model(**model.data_preprocessor(data, True), mode='loss'))
        loss.backward()
        assert all(weight.grad.isfinite().all() for weight in model.parameters())
        losses.append({key: value.item() for key, value in terms.items()})
    assert losses[0] == pytest.approx(losses[1], rel=2e-3, abs=1e-6)
    assert (losses[0]['s0.loss_bbox'] > 0) == (empty < 2)


def test_the_lite_config_predicts_as_before_with_a_model_of_mmdets_heads(tiny, trained, tmp_path):
    config, weights = write_tiny_config('cascade_swin_t_lite', tmp_path, as_stock=False), trained['det'] / 'last.pth'
    image = next(tiny['det']['data'].rglob('*.jpg'))
    expected, found = load(weights)(image), load(weights, config=config)(image)
    assert len(found.scores) and found.rles == expected.rles
    np.testing.assert_array_equal(found.boxes, expected.boxes)


def test_a_lean_model_tests_with_views_and_exports(tiny, tmp_path):
    from mmdet.apis import inference_detector, init_detector

    options = dict(config=write_tiny_config('cascade_swin_t_lean', tmp_path), data=tiny['det']['data'])
    train(work_dir=tmp_path / 'run', iters=2, precision='bf16', **options)
    weights, image = tmp_path / 'run/last.pth', next(tiny['det']['data'].rglob('*.jpg'))
    assert 'segm_mAP' in evaluate(checkpoint=weights, work_dir=tmp_path / 'test', tta=True, **options)
    export(weights, tmp_path / 'model.onnx', say=len)  # which checks the file against the model
    export(weights, tmp_path / 'plain.pth', say=len)
    stored = torch.load(tmp_path / 'plain.pth')['state_dict']
    plain, own = init_detector(Config.fromfile(tmp_path / 'plain.py'), device='cpu'), load(weights)(image)
    plain.load_state_dict(stored)
    found = inference_detector(plain, str(image)).pred_instances
    np.testing.assert_allclose(found.scores, own.scores, atol=1e-4)
    assert (found.masks.numpy() == own.masks).mean() > 0.9995
