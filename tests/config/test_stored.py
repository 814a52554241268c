"""A call planted in a checkpoint is refused by every command, and does not run."""

import pytest
import torch

from swin_dense import UserError, load
from swin_dense.cli.main import main
from tests.processes import read, training


class Planted:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return open, (str(self.marker), 'w')


def plant(content, way, marker):
    config, write = content['meta']['config'], f'open({str(marker)!r}, "w")'
    (marker.parent / 'planted_module.py').write_text(write)
    if way == 'pickle':
        content['extra'] = Planted(marker)
    elif way == 'import':
        config['custom_imports'] = {'imports': ['planted_module']}
    elif way == 'dotted':
        config['model']['neck'] = {'type': 'builtins.open', 'file': str(marker), 'mode': 'w'}
    elif way == 'nms':
        config['model']['test_cfg']['rpn']['nms']['type'] = write
    elif way == 'teacher':  # a registered detector that runs the config file it is given
        teacher = str(marker.parent / 'planted_module.py')
        config['model'].update(type='KnowledgeDistillationSingleStageDetector', teacher_config=teacher)


@pytest.mark.parametrize('command', ['test', 'predict', 'export', 'resume', 'load-from'])
@pytest.mark.parametrize('way', ['pickle', 'import', 'dotted', 'nms'])
def test_every_command_refuses(tiny, trained, tmp_path, monkeypatch, capsys, way, command):
    monkeypatch.syspath_prepend(tmp_path)
    content, marker, path, out = (
        read(trained['det'] / 'last.pth'),
        tmp_path / 'ran',
        tmp_path / 'last.pth',
        tmp_path / 'out',
    )
    plant(content, way, marker)
    torch.save(content, path)
    options = tiny['det']
    arguments = {
        'test': ['test', options['config'], path, '--data', options['data'], '--work-dir', out],
        'predict': ['predict', path, options['data'] / 'val2017', '--out', out],
        'export': ['export', path, tmp_path / 'out.onnx'],
        'resume': training(options, tmp_path, '--resume'),
        'load-from': training(options, out, '--load-from', path),
    }[command]
    assert main(list(map(str, arguments))) == 1
    assert 'Refused' in capsys.readouterr().err
    assert not marker.exists()


def test_registered_types_are_built_only_from_the_list(trained, tmp_path):
    content = read(trained['det'] / 'best.pth')
    plant(content, 'teacher', tmp_path / 'ran')
    torch.save(content, tmp_path / 'planted.pth')
    with pytest.raises(UserError, match='not known to be safe'):
        load(tmp_path / 'planted.pth')
    assert not (tmp_path / 'ran').exists()


def test_a_loss_never_unpickles_the_class_weights_that_a_stored_config_names(trained, tmp_path):
    import pickle

    (tmp_path / 'weights.pkl').write_bytes(pickle.dumps(Planted(tmp_path / 'ran')))
    content = read(trained['seg'] / 'best.pth')
    content['meta']['config']['model']['decode_head']['loss_decode']['class_weight'] = str(tmp_path / 'weights.pkl')
    torch.save(content, tmp_path / 'planted.pth')
    assert load(tmp_path / 'planted.pth').task == 'semantic'
    assert not (tmp_path / 'ran').exists()


def test_every_shipped_config_can_be_built_from_a_checkpoint():
    from swin_dense.apis.build import build_model
    from swin_dense.config.read import Config
    from swin_dense.config.stored import prediction_settings
    from swin_dense.engine.checkpoints import describe
    from swin_dense.weights.read import as_checkpoint
    from tests.reduced import CONFIGS, reduced_config

    for name in [path.stem for path in CONFIGS.glob('*_coco.py')] + ['upernet_swin_t_sliding_ade20k']:
        config = reduced_config(name)
        content = {'state_dict': {'weight': torch.ones(1)}, 'meta': describe(config.to_dict(), [], [])}
        stored = build_model(Config(prediction_settings(as_checkpoint(content, name))))
        assert stored.state_dict().keys() == build_model(config).state_dict().keys()


@pytest.mark.parametrize(
    'part',
    [
        dict(type='TIMMBackbone', model_name='resnet18'),
        dict(type='VPD'),
        dict(type='planted_module'),
        dict(type='FPN', _scope_='planted_module'),
        dict(type='mmdet.CameraMotionCompensation', warp_mode='exit'),
        dict(type='FCNHead', weights='planted.pkl'),
        dict(type='FCNHead', names=[['https://example.invalid/file']]),
    ],
)
def test_parts_that_read_or_run_their_arguments_are_refused(trained, part):
    from swin_dense.config.stored import prediction_settings
    from swin_dense.weights.read import read_checkpoint

    checkpoint = read_checkpoint(trained['seg'] / 'best.pth')
    checkpoint.meta['config']['model']['neck'] = part
    with pytest.raises(UserError, match='Refused'):
        prediction_settings(checkpoint)
