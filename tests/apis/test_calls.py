import argparse
import inspect
import json
from importlib import import_module

import numpy as np
import pytest
import torch

import swin_dense
from swin_dense.errors import UserError
from swin_dense.wording import in_python


@pytest.mark.parametrize(('name', 'command'), [('train', 'train'), ('evaluate', 'test'), ('export', 'export')])
def test_each_flag_is_an_argument(name, command):
    parser = argparse.ArgumentParser(add_help=False)
    import_module(f'swin_dense.cli.{command}').add_arguments(parser)
    flags = {action.dest for action in parser._actions if action.option_strings}
    assert flags <= set(inspect.signature(getattr(swin_dense, name)).parameters)
    assert name in dir(swin_dense)


@pytest.mark.parametrize(
    ('text', 'expected'),
    [
        ('Name it with --data DIR.', 'Name it with `data`.'),
        (
            'Add --resume to the command to go on, or choose another --work-dir.',
            'Add resume=True to go on, or choose another `work_dir`.',
        ),
        ('Pass --mask-255 class if so (--device cpu).', "Pass mask_255='class' if so (device='cpu')."),
        (
            'Try --cfg-options a.b=True, or --cfg-options c=GN.',
            "Try cfg_options={'a.b': True}, or cfg_options={'c': 'GN'}.",
        ),
        ('Name one with --config (in Python, config=...).', 'Name one with `config`.'),
        (
            'No a--data/b or /x/--data, says `check-data --json`.',
            'No a--data/b or /x/--data, says `check-data --json`.',
        ),
    ],
)
def test_flags_become_arguments(text, expected):
    assert in_python(text, inspect.signature(swin_dense.train).parameters) == expected


@pytest.mark.parametrize(
    ('name', 'options', 'message'),
    [
        ('train', {'minutes': '5'}, "not '5'"),
        ('evaluate', {'tile': '512'}, '^`tile` must be a whole'),
    ],
)
def test_an_argument_of_another_type_is_named(name, options, message):
    with pytest.raises(UserError, match=message):
        getattr(swin_dense, name)('upernet_swin_t_lite' if name == 'train' else 'best.pth', **options)


@pytest.mark.skipif(torch.cuda.is_available(), reason='needs a machine without a GPU')
def test_a_number_names_a_gpu(tiny, trained, tmp_path):
    with pytest.raises(UserError, match='device cuda:0'):
        swin_dense.load(trained['seg'] / 'last.pth', device=0)
    with pytest.raises(UserError, match='device cuda:0'):
        swin_dense.train(**tiny['seg'] | dict(work_dir=tmp_path, device=0))


def test_a_run_from_python_speaks_of_arguments(tiny, tmp_path):
    options = dict(tiny['seg'], work_dir=tmp_path, iters=np.int64(1), lr=np.float64(1e-4), task='semantic')
    metrics = swin_dense.train(**options)
    assert metrics == json.loads((tmp_path / 'metrics.json').read_text())
    scored = swin_dense.evaluate(tmp_path / 'last.pth', work_dir=tmp_path / 'test')
    assert scored['mIoU'] == pytest.approx(metrics['mIoU'])
    with pytest.raises(UserError, match=r'^`max_detections` is for detectors'):
        swin_dense.evaluate(tmp_path / 'last.pth', max_detections=5)
    for changes, message in [
        ({}, 'Add resume=True .* another `work_dir`'),
        ({'iters': 0.5}, '^`iters` must be a whole'),
    ]:
        with pytest.raises(UserError, match=message):
            swin_dense.train(**options | changes)
    with pytest.raises(UserError, match=r'^backbone=True'):
        swin_dense.export(tmp_path / 'last.pth', tmp_path / 'a.pth', backbone=True)
