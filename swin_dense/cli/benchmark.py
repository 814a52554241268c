"""Time swin_dense beside stock mmdet, mmseg and other Swin implementations, on the same weights and inputs.

The suite `accuracy` runs by itself: it trains on your folders, beside a U-Net or an R-CNN that gets the same time.
"""

import argparse
import json
import math
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from swin_dense.cli.options import positive
from swin_dense.config.shipped import find_config
from swin_dense.errors import UserError
from swin_dense.files import claim_output, write_output

# Each suite is the function of its name in this module of swin_dense.benchmark.
_SUITES = {
    'backbone': 'backbones',
    'scaling': 'backbones',
    'inference': 'inference',
    'predict': 'inference',
    'training': 'models',
    'loading': 'models',
    'memory': 'models',
    'batches': 'throughput',
    'throughput': 'throughput',
    'evaluation': 'scoring',
    'startup': 'startup',
}
# A CPU would take hours over these, and `inference` and `training` tell it as much.
_FOR_GPUS = ('batches', 'throughput')
# Further contenders of `inference`, with the values of --precision that each goes with.
_ALSO = {
    'stock-openvino': ('fp32', 'bf16'),
    'stock-onnxruntime': ('fp32',),
    'stock-compile': ('fp32', 'bf16', 'fp16'),
    'ours-openvino': ('fp32', 'bf16'),
    'ours-onnxruntime': ('fp32',),
    'ours-int8': ('fp32', 'bf16', 'fp16'),
    'ours-fp32': ('bf16', 'fp16'),
}
# The options that only `accuracy` takes, and those that it shares with the other suites.
_FOR_ACCURACY, _FOR_ALL = {'data', 'minutes', 'seeds', 'only'}, {'suites', 'device', 'json'}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        'suites',
        metavar='SUITE',
        nargs='*',
        help=f'any of {", ".join(_SUITES)} (default: all but predict that suit the device); or accuracy',
    )
    parser.add_argument('--device', metavar='D', help='default: a GPU if there is one')
    parser.add_argument('--precision', choices=['fp32', 'bf16', 'fp16'], default='fp32', help='on both sides')
    parser.add_argument('--models', nargs='+', default=[], metavar='CONFIG', help='default: the full-size models')
    parser.add_argument('--sizes', nargs='+', type=_size, metavar='HxW', help='for the backbone, inference and memory')
    parser.add_argument('--batch', type=positive, metavar='N', help='default: 1, and 2 for a training step')
    parser.add_argument('--rounds', type=positive, default=5, metavar='N', help='timed turns of each side (default: 5)')
    parser.add_argument('--steps', type=positive, default=40, metavar='N', help='for throughput (default: 40)')
    parser.add_argument('--images', type=positive, metavar='N', help='default: 5000 for evaluation, 200 for predict')
    parser.add_argument('--coco', type=Path, metavar='DIR', help='images with objects (default: generated ones)')
    parser.add_argument('--ade', type=Path, metavar='DIR', help='images with label maps (default: generated ones)')
    parser.add_argument(
        '--also', nargs='+', choices=_ALSO, default=[], metavar='NAME', help=f'for inference: any of {", ".join(_ALSO)}'
    )
    parser.add_argument('--onnx', action='store_true', help='short for --also ours-onnxruntime')
    parser.add_argument('--arch', choices=list('tsbl'), default='t', help="the backbone's size (default: t)")
    parser.add_argument('--window', type=positive, default=7, metavar='N', help="the backbone's window (default: 7)")
    parser.add_argument('--vary', action='store_true', help='give the backbone several image sizes in a row')
    parser.add_argument('--backward', action='store_true', help='time the backbone with its backward pass only')
    parser.add_argument('--compile', action='store_true', help='also time the other backbones under torch.compile')
    parser.add_argument('--data', nargs='+', type=Path, metavar='DIR', help='for accuracy: the folders to train on')
    parser.add_argument('--minutes', type=float, default=5, metavar='N', help='for accuracy, per run (default: 5)')
    parser.add_argument('--seeds', nargs='+', type=int, default=[1, 2], metavar='N', help='for accuracy (default: 1 2)')
    parser.add_argument('--only', choices=['ours', 'peers'], help='for accuracy: run one side alone')
    parser.add_argument('--json', type=Path, metavar='FILE', help='also write every measurement here')


def _size(text: str) -> tuple[int, int]:
    height, _, width = text.partition('x')
    return positive(height), positive(width)


def run(args: argparse.Namespace) -> None:
    _check(args)
    if args.json:
        claim_output(args.json, lambda path: list(json.loads(path.read_bytes())) == ['machine', 'results'])
    import torch

    from swin_dense.engine.devices import choose_device

    device, is_timed = choose_device(args.device), args.suites != ['accuracy']
    hardware = torch.cuda.get_device_name(device) if device.type == 'cuda' else torch.backends.cpu.get_cpu_capability()
    precision = f'{args.precision}, ' if is_timed else ''
    machine = f'{device} ({hardware}), {torch.get_num_threads()} threads, {precision}torch {torch.__version__}'
    print(machine, flush=True)
    if is_timed:
        results = _time(args, device)
    else:
        from swin_dense.benchmark.accuracy import accuracy

        results = accuracy(args.data, args.minutes, args.seeds, device, args.only)
    if args.json:
        with write_output(args.json) as file:
            file.write(json.dumps({'machine': machine, 'results': results}, indent=1).encode())


def _check(args: argparse.Namespace) -> None:
    for suite in set(args.suites) - {*_SUITES, 'accuracy'}:
        raise UserError(f'There is no suite {suite!r}. Choose from {", ".join(_SUITES)}, accuracy.')
    add_arguments(parser := argparse.ArgumentParser())
    given = {name for name, default in vars(parser.parse_args([])).items() if getattr(args, name) != default} - _FOR_ALL
    if 'accuracy' in args.suites:
        if len(args.suites) > 1 or not args.data:
            raise UserError('The suite accuracy runs by itself, on your folders: benchmark accuracy --data DIR ...')
        for name in sorted(given - _FOR_ACCURACY):
            raise UserError(f'The suite accuracy takes no --{name}: each side chooses its own settings.')
        if not 0 < args.minutes < math.inf or not all(0 <= seed < 2**32 for seed in args.seeds):
            raise UserError(f'--minutes must be above 0, and --seeds between 0 and {2**32 - 1}.')
        return
    for name in sorted(given & _FOR_ACCURACY):
        raise UserError(f'--{name} is for the suite accuracy alone: benchmark accuracy --data DIR ...')
    for name in args.models:
        find_config(name)
    for name in _also(args):
        if args.suites and 'inference' not in args.suites:
            raise UserError(f'{name} is a contender of the suite inference. Name that suite too.')
        if args.precision not in _ALSO[name]:
            raise UserError(f'{name} goes with --precision {" or ".join(_ALSO[name])}, not {args.precision}.')
        if (args.batch or 1) > 1 and name not in ('stock-compile', 'ours-fp32'):
            raise UserError(f'{name} is timed one image at a time. Leave out --batch.')


def _also(args: argparse.Namespace) -> tuple[str, ...]:
    return tuple(dict.fromkeys([*args.also, *['ours-onnxruntime'] * args.onnx]))


def _time(args: argparse.Namespace, device: Any) -> list[dict]:
    from swin_dense.benchmark.timing import Settings, keeping_processes
    from swin_dense.data.synthetic import make_instances, make_semantic
    from swin_dense.fast.choose import card_on_trial

    if card := card_on_trial(device):
        card.settle()  # before anything is timed
    print('Medians, with the range over the rounds.')
    results, on_gpu = [], device.type == 'cuda'
    with TemporaryDirectory() as folder, keeping_processes() if on_gpu else nullcontext():
        scratch = Path(folder)
        if not args.coco:
            make_instances(scratch / 'coco', train=16, val=8, size=(480, 640), objects=(4, 10))
        if not args.ade:
            make_semantic(scratch / 'ade', train=16, val=8, size=(512, 683))
        data = (args.coco or scratch / 'coco', args.ade or scratch / 'ade')
        options = (args.precision, args.rounds, args.batch, args.sizes, args.models)
        backbone = (args.arch, args.window, args.vary, args.compile, args.backward)
        settings = Settings(scratch, str(device), *options, *data, args.images, _also(args), *backbone, args.steps)
        for suite in args.suites or [
            name for name in _SUITES if name != 'predict' and (on_gpu or name not in _FOR_GPUS)
        ]:
            measure = getattr(import_module(f'swin_dense.benchmark.{_SUITES[suite]}'), suite)
            results += [{'suite': suite} | result for result in measure(settings)]
    return results
