import json

import pytest
from torchvision.models import resnet18

from swin_dense.apis.train import train
from swin_dense.benchmark import accuracy
from swin_dense.cli.main import main
from swin_dense.weights.read import as_checkpoint, read_checkpoint


@pytest.mark.slow
def test_both_sides_are_trained_and_scored(tiny, tmp_path, monkeypatch, capsys):
    pytest.importorskip('segmentation_models_pytorch')
    configs = {options['data'].resolve(): options['config'] for options in tiny.values()}

    def train_tiny(config, folder, data, minutes, **options):
        assert (config, minutes) == (None, 0.001)
        return train(configs[data], folder, data=data, iters=2, **options)

    def read(source):
        return as_checkpoint(resnet18().state_dict(), '') if source == accuracy.RESNET else read_checkpoint(source)

    monkeypatch.setattr(accuracy, 'train', train_tiny)
    monkeypatch.setattr(accuracy, 'read_checkpoint', read)
    options = ['--minutes', '0.001', '--seeds', '3', '--device', 'cpu', '--json', str(tmp_path / 'out.json')]
    assert main(['benchmark', 'accuracy', '--data', *map(str, configs), *options]) == 0

    results, table = json.loads((tmp_path / 'out.json').read_text())['results'], capsys.readouterr().out
    for result, peer, score, scale in zip(
        results, ('Mask R-CNN', 'U-Net'), ('segm_mAP', 'mIoU'), (100, 1), strict=True
    ):
        (ours,), (theirs,) = result['contenders']['swin_dense'], result['contenders'][peer]
        assert (ours['steps'], theirs['seed']) == (2, 3) and theirs['steps'] > 0
        assert ours['metrics'].keys() == theirs['metrics'].keys()
        row = [line for line in table.splitlines() if peer in line][-1]
        assert row.split()[-1] == f'{scale * theirs["metrics"][score]:.1f}'
    for side, name in (('ours', 'swin_dense'), ('peers', 'U-Net')):
        assert main(['benchmark', 'accuracy', '--data', str(list(configs)[1]), *options, '--only', side]) == 0
        assert list(json.loads((tmp_path / 'out.json').read_text())['results'][0]['contenders']) == [name]


@pytest.mark.parametrize(
    ('arguments', 'message'),
    [
        ('accuracy', '--data DIR'),
        ('accuracy startup --data .', 'by itself'),
        ('accuracy --data . --batch 2', 'no --batch'),
        ('accuracy --data . --minutes nan', 'above 0'),
        ('accuracy --data nowhere', 'not a folder'),
        ('--minutes 1', '--minutes is for the suite accuracy'),
    ],
)
def test_settings_that_would_be_ignored_are_refused(capsys, arguments, message):
    assert main(['benchmark', *arguments.split()]) == 1
    assert message in capsys.readouterr().err
