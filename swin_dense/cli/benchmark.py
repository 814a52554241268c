"""Time swin_dense beside stock mmdet, mmseg and other Swin implementations, on the same weights and inputs."""

import argparse
import json
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

from swin_dense.cli.options import positive
from swin_dense.config.shipped import find_config
from swin_dense.errors import UserError
from swin_dense.files import claim_output, write_output

# Each suite is the function of its name in this module of swin_dense.benchmark.
_SUITES = {
    'backbone': 'backbones',
    'scaling': 'backbones',
    'inference': 'models',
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


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        'suites', metavar='SUITE', nargs='*', help=f'any of {", ".join(_SUITES)} (default: all that suit the device)'
    )
    parser.add_argument('--device', metavar='D', help='default: a GPU if there is one')
    parser.add_argument('--precision', choices=['fp32', 'bf16', 'fp16'], default='fp32', help='on both sides')
    parser.add_argument('--models', nargs='+', default=[], metavar='CONFIG', help='default: the full-size models')
    parser.add_argument('--sizes', nargs='+', type=_size, metavar='HxW', help='for the backbone, inference and memory')
    parser.add_argument('--batch', type=positive, metavar='N', help='default: 1, and 2 for a training step')
    parser.add_argument('--rounds', type=positive, default=5, metavar='N', help='timed turns of each side (default: 5)')
    parser.add_argument('--steps', type=positive, default=40, metavar='N', help='for throughput (default: 40)')
    parser.add_argument('--images', type=positive, default=5000, metavar='N', help='for evaluation (default: 5000)')
    parser.add_argument('--coco', type=Path, metavar='DIR', help='images with objects (default: generated ones)')
    parser.add_argument('--ade', type=Path, metavar='DIR', help='images with label maps (default: generated ones)')
    parser.add_argument('--onnx', action='store_true', help='add ONNX Runtime to the inference suite')
    parser.add_argument('--arch', choices=list('tsbl'), default='t', help="the backbone's size (default: t)")
    parser.add_argument('--window', type=positive, default=7, metavar='N', help="the backbone's window (default: 7)")
    parser.add_argument('--vary', action='store_true', help='give the backbone several image sizes in a row')
    parser.add_argument('--backward', action='store_true', help='time the backbone with its backward pass only')
    parser.add_argument('--compile', action='store_true', help='also time the other backbones under torch.compile')
    parser.add_argument('--json', type=Path, metavar='FILE', help='also write every measurement here')


def _size(text: str) -> tuple[int, int]:
    height, _, width = text.partition('x')
    return positive(height), positive(width)


def run(args: argparse.Namespace) -> None:
    for suite in set(args.suites) - set(_SUITES):
        raise UserError(f'There is no suite {suite!r}. Choose from {", ".join(_SUITES)}.')
    for name in args.models:
        find_config(name)
    if args.onnx and ((args.batch or 1) > 1 or args.precision != 'fp32'):
        raise UserError('--onnx times one image at a time in fp32. Leave out --batch and --precision.')
    if args.json:
        claim_output(args.json, lambda path: list(json.loads(path.read_bytes())) == ['machine', 'results'])
    import torch

    from swin_dense.benchmark.timing import Settings, keeping_processes
    from swin_dense.data.synthetic import make_instances, make_semantic
    from swin_dense.engine.devices import choose_device

    device = choose_device(args.device)
    hardware = torch.cuda.get_device_name(device) if device.type == 'cuda' else torch.backends.cpu.get_cpu_capability()
    machine = f'{device} ({hardware}), {torch.get_num_threads()} threads, {args.precision}, torch {torch.__version__}'
    print(f'{machine}\nMedians, with the range over the rounds.')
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
        settings = Settings(scratch, str(device), *options, *data, args.images, args.onnx, *backbone, args.steps)
        for suite in args.suites or [name for name in _SUITES if on_gpu or name not in _FOR_GPUS]:
            measure = getattr(import_module(f'swin_dense.benchmark.{_SUITES[suite]}'), suite)
            results += [{'suite': suite} | result for result in measure(settings)]
    if args.json:
        with write_output(args.json) as file:
            file.write(json.dumps({'machine': machine, 'results': results}, indent=1).encode())
