"""The batched assigner and sampler against mmdet's."""

import pytest
import torch
from mmdet.models.task_modules import MaxIoUAssigner, RandomSampler
from mmengine import DefaultScope
from mmengine.structures import InstanceData

from swin_dense.fast.det.assignment import BACKGROUND, IGNORED, Objects, assign, sample


def boxes(*shape):
    """On a coarse grid, so that overlaps often tie."""
    corners = torch.randint(6, (*shape, 2))
    return torch.cat([corners, corners + torch.randint(1, 5, (*shape, 2))], -1).float()


@pytest.mark.parametrize('seed', range(5))
@pytest.mark.parametrize('settings', [(0.7, 0.3, 0.3), (0.5, 0.5, 0.0), (0.6, 0.6, 0.6, True, -1, True, False)])
def test_assigns_as_mmdet_does(settings, seed):
    torch.manual_seed(seed)
    with DefaultScope.overwrite_default_scope('mmdet'):
        assigner = MaxIoUAssigner(*settings)
    images, candidates, allowed = [boxes(n) for n in (4, 0, 9)], boxes(3, 60), torch.rand(3, 60) > 0.2
    matches = assign(assigner, Objects.of(images), candidates, allowed)
    assert (matches[~allowed] == IGNORED).all()
    for found, objects, priors, used in zip(matches, images, candidates, allowed, strict=True):
        labelled = InstanceData(bboxes=objects, labels=torch.zeros(len(objects), dtype=torch.long))
        assert torch.equal(found[used], assigner.assign(InstanceData(priors=priors[used]), labelled).gt_inds - 1)


@pytest.mark.parametrize(
    ('objects', 'background', 'taken'), [(9, 20, (2, 6)), (1, 20, (1, 7)), (9, 3, (2, 3)), (0, 0, (0, 0))]
)
def test_samples_as_many_as_mmdet_and_all_equally_often(objects, background, taken):
    torch.manual_seed(0)
    matches = torch.tensor([*range(objects), *[BACKGROUND] * background, *[IGNORED] * 4]).expand(4000, -1)
    places, found = sample(RandomSampler(8, 0.25), matches)
    kinds = [0] * taken[0] + [BACKGROUND] * taken[1]
    assert (found.clamp(max=0) == torch.tensor(kinds + [IGNORED] * (found.shape[1] - len(kinds)))).all()
    assert torch.equal(matches.gather(1, places)[found != IGNORED], found[found != IGNORED])
    shares = places[found != IGNORED].bincount(minlength=matches.shape[1]) / 4000
    expected = [taken[0] / max(objects, 1)] * objects + [taken[1] / max(background, 1)] * background + [0.0] * 4
    torch.testing.assert_close(shares, torch.tensor(expected), rtol=0, atol=0.03)
