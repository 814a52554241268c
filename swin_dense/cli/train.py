"""Train a detector or a segmenter."""

import argparse
import time

from swin_dense.cli.data_options import add_data_options, data_options
from swin_dense.cli.options import add_run_options, cfg_options, check_run_paths, positive
from swin_dense.compat.allocator import keep_free_memory
from swin_dense.errors import UserError
from swin_dense.weights.sources import check_source


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        'config',
        metavar='CONFIG',
        nargs='?',
        help='a config file, the name of a shipped config, mmdet::... or mmseg::... (default: chosen from --data)',
    )
    add_run_options(parser)
    length = parser.add_mutually_exclusive_group()
    length.add_argument('--epochs', type=positive, metavar='N', help='passes over the data; rescales the schedule')
    length.add_argument('--iters', type=positive, metavar='N', help='optimiser steps; rescales the schedule')
    length.add_argument('--minutes', type=float, metavar='N', help='the time that the whole command should take')
    parser.add_argument('--image-size', type=positive, metavar='N', help='the long side of a training input')
    parser.add_argument('--lr', type=float, metavar='X', help="the learning rate, before the config's multipliers")
    parser.add_argument(
        '--batch-size',
        type=positive,
        metavar='N',
        help="images per step in each process; scales the learning rate (default: accumulate to the recipe's batch)",
    )
    parser.add_argument('--seed', type=int, metavar='N', help='default: 0')
    parser.add_argument('--resume', action='store_true', help="go on from the work directory's last.pth")
    parser.add_argument('--load-from', metavar='CHECKPOINT', help='fine-tune a whole trained model')
    parser.add_argument(
        '--precision',
        choices=['fp32', 'bf16', 'fp16'],
        help='default: bf16 on GPUs that have it, and without a config on CPUs that have it',
    )
    parser.add_argument('--patience', type=positive, metavar='N', help='stop after N evaluations without improvement')
    parser.add_argument('--tensorboard', action='store_true', default=None, help='also log to TensorBoard')
    add_data_options(parser)


def run(args: argparse.Namespace) -> None:
    started = time.monotonic()  # The imports take seconds.
    check_run_paths(args)
    if args.load_from and not args.resume:
        check_source(args.load_from)
    if not 0 <= (args.seed or 0) < 2**32:
        raise UserError(f'--seed must be between 0 and {2**32 - 1}.')
    from swin_dense.apis.train import train

    keep_free_memory()
    names = [
        'data',
        'epochs',
        'iters',
        'minutes',
        'image_size',
        'lr',
        'batch_size',
        'seed',
        'resume',
        'load_from',
        'device',
        'precision',
    ]
    options = {name: getattr(args, name) for name in [*names, 'patience', 'max_detections', 'tensorboard']}
    options |= dict(data_options=data_options(args), cfg_options=cfg_options(args), started=started)
    train(args.config, args.work_dir, **options)
