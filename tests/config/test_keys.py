"""Every key that mmengine's Runner and its loaders read changes the run, or is refused by name."""
# ruff: noqa: E501

import inspect
import json
import os
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from mmengine.hooks import Hook
from mmengine.registry import FUNCTIONS, HOOKS, LOOPS, MODELS
from mmengine.runner import Runner, ValLoop
from mmseg.models import EncoderDecoder
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader

from swin_dense import UserError
from swin_dense.apis.evaluate import evaluate
from swin_dense.apis.train import train
from swin_dense.config.keys import KEYS
from swin_dense.config.read import read_config
from tests.processes import read

SEEN = []


@HOOKS.register_module()
class Witness(Hook):
    def before_run(self, runner):
        SEEN.append(SimpleNamespace(runner=runner, batches=[], epochs=[], rates=[], outputs=[], types=set()))
        backbone = getattr(runner.network, 'module', runner.network).backbone
        backbone.register_forward_hook(
            lambda *_: SEEN[-1].types.add((backbone.training, torch.is_autocast_enabled('cpu')))
        )

    def before_train_iter(self, runner, batch_idx, data_batch):
        SEEN[-1].batches.append([Path(sample.img_path).name for sample in data_batch['data_samples']])
        SEEN[-1].epochs.append(runner.epoch)
        SEEN[-1].rates.append(runner.optim_wrapper.param_groups[-1]['lr'])
        SEEN[-1].batch = data_batch

    def after_train_iter(self, runner, batch_idx, data_batch, outputs):
        SEEN[-1].outputs.append(outputs)

    def after_load_checkpoint(self, runner, checkpoint):
        """It has no state to keep."""


@MODELS.register_module()
class OwnStep(EncoderDecoder):
    def train_step(self, data, optim_wrapper):
        return super().train_step(data, optim_wrapper) | {'own': torch.ones(())}


@LOOPS.register_module()
class OwnValLoop(ValLoop):
    def run(self):
        SEEN[-1].own_loop = True
        return super().run()


@FUNCTIONS.register_module()
def marking_collate(items):
    return FUNCTIONS.get('pseudo_collate')(items) | {'marked': True}


@FUNCTIONS.register_module()
def marking_worker(worker, path):
    Path(path).write_text(str(os.getpid()))


@pytest.fixture
def own(tiny, tmp_path, monkeypatch):
    """Writes the tiny segmenter's config with more lines, in a folder of its own."""
    monkeypatch.chdir(tmp_path)

    def write(lines):
        text = f"{tiny['seg']['config'].read_text()}\ncustom_hooks = [dict(type='Witness')]\n{lines}\n"
        Path('own.py').write_text(text + f'data = dict(root={str(tiny["seg"]["data"])!r})')
        return 'own.py'

    return write


def log():
    return Path('run/log.txt').read_text()


def metrics():
    return json.loads(Path('run/metrics.json').read_text())


def loader(**settings):
    return f'train_dataloader.update({settings!r})'


def names(seen):
    return [name for batch in seen.batches for name in batch]


IN_ORDER = dict(type='DefaultSampler', shuffle=False)
BOARD = "dict(type='TensorboardVisBackend')"
# The key, the lines that change it, and what must then hold of a run of 6 steps on 10 images.
OBEYED = [
    ('model', "model['type'] = 'OwnStep'", lambda seen: 'own' in seen.outputs[0]),
    ('data_preprocessor', "data_preprocessor = model.pop('data_preprocessor') | dict(pad_val=7)", lambda seen: seen.runner.model.data_preprocessor.pad_val == 7),
    ('train_cfg', 'train_cfg = dict(by_epoch=False, max_iters=6, val_interval=2, val_begin=3)', lambda seen: [point['step'] for point in seen.runner.history.evaluations] == [4, 6] and seen.epochs == [0] * 5 + [1]),
    ('val_cfg', "val_cfg = dict(type='OwnValLoop', fp16=True)", lambda seen: seen.own_loop and (False, True) in seen.types),
    ('val_dataloader', 'val_dataloader = val_cfg = val_evaluator = None', lambda seen: metrics() == {} and Path('run/last.pth').exists()),
    ('val_evaluator', "val_evaluator = dict(type='IoUMetric', iou_metrics=['mFscore'])", lambda seen: 'mFscore' in metrics() and 'mIoU' not in metrics()),
    ('optim_wrapper', "optim_wrapper.update(type='AmpOptimWrapper', clip_grad=dict(max_norm=1))", lambda seen: (True, True) in seen.types and 'train/grad_norm' in seen.runner.message_hub.log_scalars),
    ('optim_wrapper', 'optim_wrapper.update(accumulative_counts=3)', lambda seen: read('run/last.pth')['training']['optimizer'][0]['step'] == 2),
    ('param_scheduler', "train_cfg = dict(by_epoch=False, max_iters=6, val_interval=1)\nparam_scheduler = dict(type='ReduceOnPlateauLR', monitor='mIoU', rule='greater', patience=0, threshold=99.0)", lambda seen: seen.rates[:4] == pytest.approx([1e-4, 1e-4, 1e-5, 1e-6])),
    ('auto_scale_lr', 'auto_scale_lr = dict(enable=True, base_batch_size=8)', lambda seen: seen.rates[0] == pytest.approx(1e-4 / 4)),
    ('default_hooks', "default_hooks = dict(checkpoint=dict(type='CheckpointHook', by_epoch=False, interval=2, max_keep_ckpts=2, save_best='mIoU'))", lambda seen: sorted(path.name for path in Path('run').glob('*iter*')) == ['best_mIoU_iter_6.pth', 'iter_4.pth', 'iter_6.pth'] and read('run/iter_4.pth')['training']['step'] == 4),
    ('custom_hooks', "custom_hooks += [dict(type='EMAHook')]", lambda seen: 'ema_state_dict' in read('run/last.pth')),
    ('log_processor', "log_processor = dict(by_epoch=False, num_digits=7)\ndefault_hooks = dict(logger=dict(interval=3))", lambda seen: len(re.findall(r'Iter\(train\).* loss: \d\.\d{7} ', log())) >= 2),
    ('log_level', "log_level = 'ERROR'", lambda seen: not Path('run/log.txt').exists() or not log()),
    ('visualizer', f"visualizer = dict(type='SegLocalVisualizer', vis_backends=[{BOARD}])\ndefault_hooks = dict(visualization=dict(type='SegVisualizationHook', draw=True, interval=1))", lambda seen: len(EventAccumulator(str(next(Path('run').rglob('events.out*')))).Reload().Tags()['images']) == 5),
    ('vis_backends', f'vis_backends = [{BOARD}]', lambda seen: any(Path('run').rglob('events.out*'))),
    ('randomness', 'randomness = dict(seed=None)', lambda seen: read_config('run/config.py').randomness.seed == seen.runner.seed != 0),
    ('env_cfg', 'env_cfg = dict(cudnn_benchmark=True)', lambda seen: torch.backends.cudnn.benchmark),
    ('experiment_name', "experiment_name = 'pears'", lambda seen: '<h1>pears' in Path('run/report.html').read_text()),
    ('resume', 'resume = True', lambda seen: 'starts at step 0' in log()),
    ('compile', "compile = dict(backend='eager', disable=True)\nlog_level = 'INFO'", lambda seen: 'compiled' in log()),
    ('activation_checkpointing', "activation_checkpointing = ['backbone']", lambda seen: 'forward' in vars(seen.runner.model.backbone) and len(seen.runner.optim_wrapper.optimizer.state) == len(list(seen.runner.model.parameters()))),
    ('batch_size', loader(batch_size=3) + '\nauto_scale_lr = None', lambda seen: {len(batch) for batch in seen.batches} == {3}),
    ('sampler', loader(sampler=IN_ORDER), lambda seen: names(seen)[:10] == sorted(set(names(seen)))),
    ('batch_sampler', loader(sampler=IN_ORDER, batch_size=4, batch_sampler=dict(type='torch.utils.data.BatchSampler', drop_last=False)), lambda seen: list(map(len, seen.batches)) == [4, 4, 2] * 2),
    ('drop_last', loader(batch_size=4, drop_last=True), lambda seen: seen.epochs == [0, 0, 1, 1, 2, 2]),
    ('num_batch_per_epoch', loader(num_batch_per_epoch=2), lambda seen: seen.epochs == [0, 0, 1, 1, 2, 2]),
    ('collate_fn', loader(collate_fn=dict(type='marking_collate')), lambda seen: seen.batch['marked']),
    ('dataset', "train_dataloader['dataset'] = dict(type='RepeatDataset', times=2, dataset=train_dataloader['dataset'] | dict(indices=3))", lambda seen: len(set(names(seen))) == 3 and seen.epochs == [0, 0, 0, 1, 1, 1]),
    (
        'num_workers worker_init_fn persistent_workers prefetch_factor timeout multiprocessing_context pin_memory pin_memory_device',
        loader(num_workers=1, worker_init_fn=dict(type='marking_worker', path='worker'), persistent_workers=False, prefetch_factor=3, timeout=60, multiprocessing_context='fork', pin_memory=False, pin_memory_device='cpu'),
        lambda seen: int(Path('worker').read_text()) != os.getpid() and [getattr(seen.runner.train_dataloader, key) for key in ('persistent_workers', 'prefetch_factor', 'timeout', 'pin_memory_device')] == [False, 3, 60, 'cpu'],
    ),
    ('in_order', loader(in_order=False), lambda seen: 'does not hold the state of: train_dataloader.in_order' in log()),
]  # fmt: skip
# The key, the lines, and what the refusal must name.
REFUSED = [
    ('default_scope', "default_scope = 'mmpose'", 'mmpose'),
    ('launcher', "launcher = 'slurm'", 'launcher'),
    ('launcher', "launcher = 'pytorch'", 'launcher'),
    ('runner_type', "runner_type = 'FlexibleRunner'", 'runner_type'),
    ('sync_bn', "sync_bn = 'mmcv'", 'sync_bn'),
    ('load_from', "load_from = 'nowhere.pth'", 'nowhere.pth'),
    ('model_wrapper_cfg', "model_wrapper_cfg = dict(type='NoSuchWrapper')", 'NoSuchWrapper'),
    ('efficient_conv_bn_eval', "efficient_conv_bn_eval = ['decode_head']", 'efficient_conv_bn_eval'),
    ('optim_wrapper', "optim_wrapper['paramwise_cfg']['custom_keys']['head'] = dict(lr_multi=2)", 'lr_multi'),
    ('val_evaluator', "val_evaluator = dict(type='IoUMetric', iou_metric='mDice')", 'iou_metric'),
    ('data_preprocessor', 'data_preprocessor = dict(pad_val=7)', 'model.data_preprocessor'),
    ('train_dataloader', loader(sampler=dict(type='NoSuchSampler')), 'NoSuchSampler'),
    ('train_dataloader', loader(batchsize=4), 'batchsize'),
    ('shuffle', loader(shuffle=True), 'shuffle'),
    ('generator', loader(generator=1), 'generator'),
    ('val_evaluator', "val_evaluator = dict(type='NoSuchMetric')", 'NoSuchMetric'),
    ('test_evaluator', "test_evaluator = dict(type='NoSuchMetric')", 'NoSuchMetric'),
    ('test_cfg', "test_cfg = dict(type='NoSuchLoop')", 'NoSuchLoop'),
    ('test_dataloader', "test_dataloader['dataset']['pipeline'] += [dict(type='NoSuchStep')]", 'NoSuchStep'),
    ('tta_model', "tta_model = dict(type='NoSuchTTA')", 'NoSuchTTA'),
    ('default_hooks', 'default_hooks = dict(sampler_seed=None)', 'sampler_seed'),
    ('default_hooks', "default_hooks = dict(checkpoint=dict(type='CheckpointHook', intervall=2))", 'intervall'),
    ('default_hooks', "default_hooks = dict(checkpoint=dict(type='CheckpointHook', save_best='mIOU'))", 'mIOU'),
    ('custom_hooks', "custom_hooks = [dict(type='NoSuchHook')]", 'NoSuchHook'),
    ('visualizer', "vis_backends = [dict(type='WandbVisBackend')]", 'wandb'),
    ('log_processor', 'log_processor = dict(windowsize=3)', 'windowsize'),
    ('env_cfg', 'env_cfg = dict(cudnn_benchmarks=True)', 'cudnn_benchmarks'),
    ('randomness', 'randomness = dict(sead=1)', 'sead'),
    ('model', "model['test_cfg']['mod'] = 'slide'", 'mod'),
    (
        'optim_wrapper',
        "optim_wrapper['paramwise_cfg']['custom_keys']['bakbone'] = dict(lr_mult=2)",
        'Did you mean backbone',
    ),
    ('optim_wrapper', "optim_wrapper['clip_grad'] = dict(max_nrom=1)", 'max_nrom'),
    ('', 'max_detections = 5', 'for detectors'),
    ('', "patience = 'abc'", 'patience must be a number'),
    ('', 'val_evaluater = dict()', 'Did you mean val_evaluator'),
    ('', 'param_schedulers = []', 'Did you mean param_scheduler'),
    ('', 'custom_hook = []  # custom_hook is not read', 'Did you mean custom_hooks'),
    ('', "resume_from = 'last.pth'", 'Did you mean resume'),
]
# work_dir has a test below, and find_unused_parameters one among those of several processes.
ELSEWHERE = {'work_dir', 'find_unused_parameters'}
SIX_STEPS = 'train_cfg = dict(by_epoch=False, max_iters=6, val_interval=6)\nparam_scheduler = []\n'


def test_the_tables_cover_what_mmengine_reads():
    of_runner = set(re.findall(r"""cfg(?:\.get\(|\[)'(\w+)'""", inspect.getsource(Runner.from_cfg)))
    of_runner |= set(re.findall(r"self\.cfg\.get\(\s*'(\w+)'", inspect.getsource(Runner)))
    of_loaders = {*inspect.signature(DataLoader).parameters, 'num_batch_per_epoch'}
    assert len(of_runner) > 25 and of_runner <= KEYS
    assert of_runner | of_loaders <= {key for keys, *_ in OBEYED + REFUSED for key in keys.split()} | ELSEWHERE


@pytest.mark.parametrize(('key', 'lines', 'holds'), OBEYED, ids=[case[0].split()[0] for case in OBEYED])
def test_a_key_is_obeyed(own, monkeypatch, key, lines, holds):
    monkeypatch.setattr(torch.backends.cudnn, 'benchmark', False)
    train(own(SIX_STEPS + lines), 'run', device='cpu')
    assert holds(SEEN.pop())


@pytest.mark.parametrize(('key', 'lines', 'named'), REFUSED, ids=[case[2] for case in REFUSED])
def test_a_key_is_refused_before_the_first_step(own, key, lines, named):
    SEEN.clear()
    with pytest.raises(UserError, match=named):
        train(own(SIX_STEPS + lines), 'run', device='cpu')
    assert not any(seen.batches for seen in SEEN)


def test_variables_are_legal_and_are_not_written_out(own):
    train(own("train_dataset = 2\nmodels = 'elsewhere'\nwork_dir = models\nunused = 1"), iters=1, device='cpu')
    written = Path('elsewhere/config.py').read_text()
    assert set(re.findall(r'^(\w+) =', written, re.M)) <= KEYS - {'work_dir'}
    with pytest.raises(UserError, match='train_dataset'):
        read_config('own.py', {'train_dataset': 3})


@pytest.mark.parametrize(
    ('lines', 'options', 'holds'),
    [
        ("precision = 'bf16'", {}, lambda seen: seen.types == {(False, True)}),
        ("precision = 'bf16'", {'precision': 'fp32'}, lambda seen: seen.types == {(False, False)}),
        ('test_cfg = dict(fp16=True)', {}, lambda seen: seen.types == {(False, True)}),
        ("test_evaluator = dict(type='IoUMetric', iou_metrics=['mFscore'])", {}, lambda seen: 'mFscore' in metrics()),
        ("tta_model = dict(type='SegTTAModel')", {'tta': True}, lambda seen: type(seen.runner.model).__name__ == 'SegTTAModel'),
    ],
)  # fmt: skip
def test_testing_obeys_its_keys(own, trained, lines, options, holds):
    assert evaluate(own(lines), trained['seg'] / 'last.pth', 'run', device='cpu', **options)
    assert holds(SEEN.pop())


def test_a_stock_base_is_found_and_its_variables_are_dropped(tmp_path):
    (tmp_path / 'mine.py').write_text(
        "_base_ = 'mmdet::swin/retinanet_swin-t-p4-w7_fpn_1x_coco.py'\nlog_level = 'ERROR'"
    )
    config, stock = read_config(tmp_path / 'mine.py'), read_config('mmdet::swin/retinanet_swin-t-p4-w7_fpn_1x_coco')
    assert config.to_dict() == stock.to_dict() | {'experiment_name': 'mine', 'log_level': 'ERROR'}
    assert config.model.type == 'RetinaNet' and 'data_root' not in config
    with pytest.raises(UserError, match=r'Did you mean mmdet::swin/retinanet_swin-t-p4-w7_fpn_1x_coco\.py'):
        read_config('mmdet::swin/retinanet_swin-t-p4-w7_fpn_2x_coco.py')
