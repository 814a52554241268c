import json
import os
import shutil
import socket
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from tests.helpers import assert_near, slow
from tests.processes import assert_identical, finish, read, start, training
from tests.reduced import write_tiny_config


def free_port():
    with socket.create_server(('127.0.0.1', 0)) as server:
        return server.getsockname()[1]


def in_two_processes(*arguments):
    group = dict(WORLD_SIZE=2, MASTER_ADDR='127.0.0.1', MASTER_PORT=free_port(), GLOO_SOCKET_IFNAME='lo')
    assert finish(*(start(*arguments, RANK=rank, LOCAL_RANK=rank, **group) for rank in (0, 1))) == [0, 0]


@pytest.fixture(scope='module')
def models(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp('htc')
    data = shutil.copytree(tiny['det']['data'], folder / 'data')
    for image in list(data.glob('*2017/*.jpg')):
        path = data / 'stuffthingmaps' / image.parent.name / f'{image.stem}.png'
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.asarray(Image.open(image))[..., 0] // 2).save(path)
    return tiny | {'htc': dict(config=write_tiny_config('htcpp_swin_b_coco', folder), data=data)}


@pytest.mark.parametrize('name', ['det', 'seg', *slow('htc')])
def test_two_processes_match_one_and_resume(models, tmp_path, name):
    """One process accumulates the same batches with the same seeds, so sampling and batch norms are held equal."""
    overrides = ['model.backbone.frozen_stages=1', 'model.backbone.with_cp=True', 'auto_scale_lr.base_batch_size=8']
    # With SGD from a standing start, the momentum after one step is the gradient itself.
    config = tmp_path / 'sgd.py'
    config.write_text(
        f'_base_ = {str(models[name]["config"])!r}\nparam_scheduler = []\n'
        "optim_wrapper = dict(optimizer=dict(_delete_=True, type='SGD', lr=0.001, momentum=0.9, weight_decay=0))"
    )

    def command(folder, steps):
        options = models[name] | {'config': config}
        return training(options, tmp_path / folder, '--iters', steps, '--resume', '--cfg-options', *overrides)

    in_two_processes(*command('two', 1))
    assert finish(start(*command('one', 1))) == [0]
    one, two = (read(tmp_path / folder / 'last.pth') for folder in ('one', 'two'))
    assert any('semantic_head' in key for key in two['state_dict']) == (name == 'htc')
    assert one['training']['optimizer'].keys() == two['training']['optimizer'].keys() != set()
    for key, state in one['training']['optimizer'].items():
        assert_near(two['training']['optimizer'][key]['momentum_buffer'], state['momentum_buffer'], 1e-4)

    in_two_processes(*command('two', 3))
    in_two_processes(*command('whole', 3))
    assert_identical(tmp_path / 'two/last.pth', tmp_path / 'whole/last.pth')

    alone = ['test', config, tmp_path / 'two/last.pth', '--data', models[name]['data'], '--work-dir', tmp_path / 'test']
    assert finish(start(*alone, '--device', 'cpu')) == [0]
    for file in ('metrics.json', 'per_class.json'):  # five images, so the two shares are uneven
        assert json.loads((tmp_path / 'two' / file).read_text()) == json.loads((tmp_path / 'test' / file).read_text())


def test_two_processes_obey_the_keys_that_concern_them(tiny, tmp_path):
    """The auxiliary head gets no loss here, and each process notes the images that it draws."""
    (tmp_path / 'own_parts.py').write_text(
        'from mmengine.registry import MODELS\n'
        'from mmengine.dist import get_rank\n'
        'from mmseg.models import EncoderDecoder\n'
        '@MODELS.register_module()\n'
        'class Noting(EncoderDecoder):\n'
        '    def _auxiliary_head_forward_train(self, maps, samples):\n'
        f'        with open({str(tmp_path)!r} + f"/drawn{{get_rank()}}", "a") as file:\n'
        '            print(*(sample.img_path for sample in samples), file=file)\n'
        '        return {}\n'
    )
    config = tmp_path / 'own.py'
    config.write_text(
        f'_base_ = {str(tiny["seg"]["config"])!r}\n__import__("sys").path.append({str(tmp_path)!r})\n'
        "custom_imports = dict(imports=['own_parts'])\nmodel = dict(type='Noting')\n"
        'find_unused_parameters = True\nrandomness = dict(diff_rank_seed=True)\n'
        "train_dataloader = dict(sampler=dict(type='DefaultSampler'), dataset=dict(indices=8))\n"
        "val_evaluator = dict(type='IoUMetric', iou_metrics=['mDice'])\n"
    )
    in_two_processes(*training(tiny['seg'] | {'config': config}, tmp_path / 'run', '--epochs', 1))
    drawn = [(tmp_path / f'drawn{rank}').read_text().split() for rank in (0, 1)]
    assert list(map(len, drawn)) == [4, 4] and len({*drawn[0], *drawn[1]}) == 8
    assert 'mDice' in json.loads((tmp_path / 'run/metrics.json').read_text())


def test_torchrun(tiny, trained, tmp_path):
    launch = [sys.executable, '-m', 'torch.distributed.run', '--nproc-per-node=2', f'--master-port={free_port()}']
    command = ['test', tiny['seg']['config'], trained['seg'] / 'last.pth', '--data', tiny['seg']['data']]
    environment = os.environ | {'GLOO_SOCKET_IFNAME': 'lo'}
    arguments = [
        *launch,
        '--master-addr=127.0.0.1',
        '-m',
        'swin_dense',
        *command,
        '--work-dir',
        tmp_path,
        '--device=cpu',
    ]
    output = subprocess.run(
        arguments, check=True, stdout=subprocess.PIPE, text=True, env=environment, timeout=240
    ).stdout
    assert output.count('mIoU') == 1
    expected = json.loads((trained['seg'] / 'metrics.json').read_text())
    assert json.loads((tmp_path / 'metrics.json').read_text()) == pytest.approx(expected, abs=0.01)
