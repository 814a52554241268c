import pytest
import torch
from mmengine import Config
from mmengine.runner import checkpoint as mmengine_checkpoints
from torchvision.models import resnet18

from swin_dense import UserError
from swin_dense.apis.build import build_model
from swin_dense.apis.initialise import initialise
from swin_dense.weights import download, sources
from tests.weights.helpers import backbone, picture, randomise, serve

RESNET = dict(type='ResNet', depth=18)
SWIN = dict(embed_dims=8, depths=(2, 2, 2, 2), num_heads=(1, 2, 4, 8), window_size=4)
SWIN_URL = 'https://github.com/SwinTransformer/storage/releases/download/v1.0.0/swin_{}.pth'


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv('SWIN_DENSE_CACHE', str(tmp_path / 'cache'))
    monkeypatch.chdir(tmp_path)


def start(file, **options):
    return dict(type='Pretrained', checkpoint=file, **options)


def started(body, **options):
    head = dict(type='FCNHead', in_channels=8, channels=8, num_classes=3)
    model = dict(type='EncoderDecoder', backbone=body, decode_head=head, **options)
    config = Config(dict(default_scope='mmseg', model=model))
    model = build_model(config)
    initialise(model, config, 'abc')
    return model.eval()


@pytest.mark.parametrize(
    ('stored', 'named'), [('', {}), ('backbone.', {}), ('teacher.body.', {'prefix': 'teacher.body'})]
)
def test_a_classifier_starts_a_backbone_with_added_layers(stored, named):
    weights = randomise(resnet18()).state_dict()
    torch.save({stored + key: value for key, value in weights.items()}, 'start.pth')
    model = started(RESNET | dict(in_channels=4, init_cfg=start('start.pth', **named)))
    assert torch.equal(model.backbone.layer4[1].conv2.weight, weights['layer4.1.conv2.weight'])
    torch.testing.assert_close(model.backbone.conv1.weight.sum(1), weights['conv1.weight'].sum(1))


def test_layers_of_a_new_kind_may_be_missing_but_no_others():
    plugin = dict(cfg=dict(type='ContextBlock', ratio=0.25), position='after_conv3')
    narrow = dict(type='ResNet', depth=50, base_channels=8, stem_channels=8)
    weights = randomise(started(narrow).backbone).state_dict()
    torch.save(weights, 'start.pth')
    model = started(narrow | dict(plugins=[plugin]), pretrained='start.pth')
    assert torch.equal(model.backbone.layer3[5].conv3.weight, weights['layer3.5.conv3.weight'])
    with pytest.raises(UserError, match=r'Missing from the file: layer3\.6\.conv1'):
        started(narrow | dict(depth=101), pretrained='start.pth')


@pytest.mark.parametrize('kind', ['SwinTransformer', 'SwinDense'])
def test_official_weights_start_either_swin(kind):
    source = randomise(backbone())
    torch.save({f'net.{key}': value for key, value in source.state_dict().items()}, 'start.pth')
    model = started(dict(type=kind, init_cfg=start('start.pth', prefix='net.'), **SWIN))
    torch.testing.assert_close(list(model.backbone(picture(64, 64))), list(source(picture(64, 64))), atol=1e-4, rtol=0)


def test_catalogue_names_are_read_safely(tmp_path, monkeypatch):
    class Planted:
        def __reduce__(self):
            return open, (str(tmp_path / 'ran'), 'w')

    torch.save({'state_dict': {'conv1.weight': Planted()}}, 'planted.pth')
    with serve({'/r18.pth': (tmp_path / 'planted.pth').read_bytes()}) as (url, requests):
        monkeypatch.setattr(mmengine_checkpoints, 'load_file', lambda path: {'r18': f'{url}/r18.pth'})
        monkeypatch.setattr(mmengine_checkpoints, 'get_deprecated_model_names', dict)
        with pytest.raises(UserError):
            started(RESNET, pretrained='open-mmlab://r18')
    assert requests == ['/r18.pth'] and not (tmp_path / 'ran').exists()
    with pytest.raises(UserError, match='knows no weights named torchvision://resnet19'):
        started(RESNET, pretrained='torchvision://resnet19')


def test_a_failed_download_says_how_to_go_on():
    with serve({}) as (url, _), pytest.raises(UserError, match=r'(?s)404.*local file.*from scratch'):
        started(RESNET | dict(init_cfg=start(f'{url}/gone.pth')))


@pytest.mark.parametrize(
    ('url', 'repo'),
    [
        (SWIN_URL.format('tiny_patch4_window7_224'), 'swin_tiny_patch4_window7_224.ms_in1k'),
        (SWIN_URL.format('base_patch4_window12_384_22k'), 'swin_base_patch4_window12_384.ms_in22k'),
        (
            'https://download.openmmlab.com/mmsegmentation/v0.5/pretrain/swin/'
            'swin_small_patch4_window7_224_20220317-7ba6d6dd.pth',
            'swin_small_patch4_window7_224.ms_in1k',
        ),
        (mmengine_checkpoints.get_torchvision_models()['resnet50'], 'resnet50.tv_in1k'),
    ],
)
def test_the_hub_stands_in_for_a_host_that_is_down(monkeypatch, url, repo):
    def refuse(*arguments, **options):
        raise UserError('Cannot download.')

    monkeypatch.setattr(download, 'download', refuse)
    monkeypatch.setattr(sources, '_from_hub', lambda repo, file: repo)
    assert sources.resolve(url) == f'timm/{repo}'
    with pytest.raises(UserError, match='Cannot download'):
        sources.resolve(url.replace('.pth', 'to1k.pth'))


@pytest.mark.parametrize(
    'body',
    [
        dict(type='PIDNet', channels=8, ppm_channels=8),
        dict(type='VisionTransformer', img_size=32, embed_dims=8, num_layers=1, num_heads=1),
        dict(type='BEiT', img_size=32, embed_dims=8, num_layers=1, num_heads=1),
        dict(type='mmdet.PyramidVisionTransformer', embed_dims=8, num_layers=[1] * 4, convert_weights=False),
        dict(type='mmdet.DetectoRS_ResNet', depth=50, base_channels=4, stem_channels=4),
    ],
)
def test_backbones_that_load_their_own_files(body):
    weights = randomise(started(body).backbone).state_dict()
    torch.save(weights, 'start.pth')
    torch.testing.assert_close(started(body | dict(init_cfg=start('start.pth'))).backbone.state_dict(), weights)
