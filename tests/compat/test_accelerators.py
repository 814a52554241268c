import pytest
import torch
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import HorizontalBoxes
from mmengine.model import BaseModel
from mmengine.structures import InstanceData
from torch.utils.data._utils.pin_memory import pin_memory

from swin_dense.compat.accelerators import repair_data_elements, spare_the_host


def test_a_loader_pins_the_labels(monkeypatch):
    repair_data_elements()
    monkeypatch.setattr(torch.Tensor, 'pin_memory', lambda tensor, *device: tensor + 1)
    instances = InstanceData(bboxes=HorizontalBoxes(torch.zeros(1, 4)), labels=torch.zeros(1), names=['a'])
    (sample,) = pin_memory({'data_samples': [DetDataSample(gt_instances=instances)]})['data_samples']
    assert sample.gt_instances.bboxes.tensor.all() and sample.gt_instances.labels.all()


def test_losses_add_up_as_in_mmengine():
    model = type('Model', (BaseModel,), {'forward': None})()
    losses = {'loss_a': torch.rand(3), 'acc': torch.rand(1), 'loss_b': [torch.rand(()), torch.rand(2, 2)], 'loss_c': []}
    expected = model.parse_losses(losses)[1]
    spare_the_host(model)
    loss, terms = model.parse_losses(losses)
    assert list(terms) == list(expected) and terms['loss'] is loss
    assert list(map(float, terms.values())) == pytest.approx(list(map(float, expected.values())))
