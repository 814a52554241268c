"""Write a model as one checked ONNX file for images of any size, or as a checkpoint for plain mmdet or mmseg."""

import argparse
from functools import partial
from pathlib import Path

from swin_dense.cli.data_options import add_data_options, data_options
from swin_dense.cli.options import add_cfg_options, cfg_options
from swin_dense.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('checkpoint', help='a path, a URL, hf://owner/repo or a model zoo name')
    parser.add_argument('out', type=Path, metavar='OUT', help='NAME.onnx, or NAME.pth for plain mmdet or mmseg')
    parser.add_argument('--config', help='needed only for a checkpoint that does not hold its config')
    parser.add_argument('--backbone', action='store_true', help="export only the backbone, with each stage's features")
    parser.add_argument('--precision', choices=['fp32', 'int8'], help='of the ONNX file (default: fp32)')
    parser.add_argument('--data', metavar='DIR', help='for int8: the folder to calibrate on and to score on')
    add_cfg_options(parser)
    add_data_options(parser)


def run(args: argparse.Namespace) -> None:
    if args.checkpoint.lower().endswith('.onnx'):
        raise UserError(f'{args.checkpoint} is exported already. Name the checkpoint first, then the file to write.')
    from swin_dense.apis.export import export

    options = {'precision': args.precision, 'data': args.data, 'data_options': data_options(args)}
    say = partial(print, flush=True)
    export(args.checkpoint, args.out, args.config, cfg_options(args), args.backbone, say, **options)
