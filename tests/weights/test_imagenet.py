"""The authors' real Swin-T weights, from the Hugging Face hub."""

import pytest
import torch

from swin_dense import SwinClassifier, UserError, load_weights
from swin_dense.swin.model import SwinTransformer
from swin_dense.weights.read import read_checkpoint
from swin_dense.weights.sources import resolve
from swin_dense.weights.zoo import imagenet_source
from tests.weights.helpers import picture


def fetch(source):
    try:
        path = resolve(source)
    except UserError as error:
        pytest.skip(str(error))
    return read_checkpoint(path)


@pytest.fixture(scope='module')
def from_timm():
    return fetch(imagenet_source('tiny', 7))


@torch.no_grad()
def test_timm_and_microsoft_files_give_the_same_features(from_timm):
    from_microsoft = fetch('hf://microsoft/swin-tiny-patch4-window7-224')
    assert from_microsoft.classes[1].startswith('goldfish')
    features = []
    for checkpoint in (from_timm, from_microsoft):
        model = SwinTransformer(embed_dims=96, depths=(2, 2, 6, 2), num_heads=(3, 6, 12, 24), window_size=7).eval()
        load_weights(model, checkpoint)
        features.append(model(picture(97, 130)))
    torch.testing.assert_close(*features)


@torch.no_grad()
def test_classifier_gives_timms_logits(from_timm):
    reference = pytest.importorskip('timm').create_model('swin_tiny_patch4_window7_224').eval()
    reference.load_state_dict(
        {key: value for key, value in from_timm.state_dict.items() if key in reference.state_dict()}
    )
    model, image = SwinClassifier('tiny').eval(), picture(224, 224)
    load_weights(model, from_timm, 'exact')
    torch.testing.assert_close(model(image), reference(image), atol=1e-4, rtol=0)

    assert not load_weights(model, model.state_dict(), 'exact').reset
    assert load_weights(SwinClassifier('tiny', num_classes=3), from_timm, 'finetune').reset == [
        'head.weight',
        'head.bias',
    ]
