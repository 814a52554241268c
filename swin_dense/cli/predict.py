"""Run a trained model on images, folders and videos, and write overlays with COCO results or label maps."""

import argparse
import sys
from pathlib import Path

import swin_dense
from swin_dense.cli.options import add_cfg_options, cfg_options
from swin_dense.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add('checkpoint', help='a path, a URL, hf://owner/repo, a model zoo name or an exported .onnx file')
    add('inputs', nargs='+', type=Path, metavar='input', help='images, videos, or folders to search for them')
    add('--out', required=True, type=Path, metavar='DIR', help='the folder to write to')
    add('--config', help='needed only for a checkpoint that does not hold its config')
    add('--score-threshold', type=float, default=0.3, metavar='T', help='lowest score to draw and list (default: 0.3)')
    add('--tile', type=int, metavar='SIZE', help='predict in tiles of this many pixels a side, for large images')
    add('--tile-overlap', type=float, default=0.25, metavar='SHARE', help='least overlap of tiles (default: 0.25)')
    add('--device', help='cpu, cuda, cuda:1, ... (default: the GPU if there is one)')
    add_cfg_options(parser)


def run(args: argparse.Namespace) -> int:
    if not 0 <= args.score_threshold <= 1:
        raise UserError(f'--score-threshold must be from 0 to 1, not {args.score_threshold}.')
    if args.out.exists() and not args.out.is_dir():
        raise UserError(f'{args.out} is a file. Give --out a folder.')

    from swin_dense.apis.predict import Predictor, plan_jobs
    from swin_dense.apis.tiling import check_tiling

    if args.tile is not None:
        check_tiling(args.tile, args.tile_overlap)
    jobs = plan_jobs(args.inputs, args.out)
    options = cfg_options(args) if args.cfg_options else None  # Reading them imports mmengine, which ONNX can spare.
    model = swin_dense.load(args.checkpoint, config=args.config, device=args.device, cfg_options=options)
    summary = Predictor(model, args.out, args.score_threshold, args.tile, args.tile_overlap).run(jobs)

    if summary.images:
        found = '' if model.task == 'semantic' else f', objects found: {len(summary.objects)}'
        print(f'Images and frames predicted: {len(summary.images)}{found}. The results are in {args.out}')
    if summary.failures:
        print(f'{len(summary.failures)} of {len(jobs)} files could not be read; see above.', file=sys.stderr)
    return 1 if summary.failures else 0
