"""Write a model as one checked ONNX file for images of any size, or as a checkpoint for plain mmdet or mmseg."""

import argparse
from functools import partial
from pathlib import Path

from swin_dense.cli.options import add_cfg_options, cfg_options
from swin_dense.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('checkpoint', help='a path, a URL, hf://owner/repo or a model zoo name')
    parser.add_argument('out', type=Path, metavar='OUT', help='NAME.onnx, or NAME.pth for plain mmdet or mmseg')
    parser.add_argument('--config', help='needed only for a checkpoint that does not hold its config')
    parser.add_argument('--backbone', action='store_true', help="export only the backbone, with each stage's features")
    add_cfg_options(parser)


def run(args: argparse.Namespace) -> None:
    if args.checkpoint.lower().endswith('.onnx'):
        raise UserError(f'{args.checkpoint} is exported already. Name the checkpoint first, then the file to write.')
    from swin_dense.apis.export import export

    export(args.checkpoint, args.out, args.config, cfg_options(args), args.backbone, partial(print, flush=True))
