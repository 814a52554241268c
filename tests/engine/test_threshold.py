import json
from pathlib import Path

import pytest

from swin_dense.apis.train import train
from swin_dense.config.stored import score_threshold
from swin_dense.det import analysis
from swin_dense.errors import UserError
from swin_dense.weights.read import as_checkpoint, read_checkpoint

KEPT = Path(__file__).with_name('format_2')


def test_each_checkpoint_has_the_threshold_of_its_own_weights(tiny, tmp_path, monkeypatch):
    thresholds = iter([0.11, 0.22])
    monkeypatch.setattr(analysis, 'best_threshold', lambda matches: next(thresholds))
    monkeypatch.setattr('swin_dense.engine.report.headline', lambda *_: {'bbox_mAP': 0.5})  # The first stays the best.
    options = {
        'train_cfg.val_interval': 2,
        'default_hooks': {'checkpoint': dict(type='CheckpointHook', interval=3, by_epoch=False, save_last=False)},
        'val_evaluator': {'type': 'CocoMetric'},
    }
    train(work_dir=tmp_path, iters=4, device='cpu', cfg_options=options, **tiny['det'])
    stored = {path.name: score_threshold(read_checkpoint(path)) for path in tmp_path.glob('*.pth')}
    assert stored == {'best.pth': 0.11, 'iter_3.pth': 0.3, 'last.pth': 0.22}
    assert json.loads((tmp_path / 'metrics.json').read_bytes())['score_threshold'] == 0.22


def test_a_checkpoint_without_one_keeps_the_default():
    assert score_threshold(read_checkpoint(KEPT / 'det/best.pth')) == 0.3


@pytest.mark.parametrize('value', ['0.5', float('nan'), 7, None])
def test_a_damaged_one_is_refused(value):
    content = read_checkpoint(KEPT / 'det/best.pth').content | {'meta': {'score_threshold': value}}
    with pytest.raises(UserError, match=r'odd\.pth.*score_threshold'):
        score_threshold(as_checkpoint(content, 'odd.pth'))
