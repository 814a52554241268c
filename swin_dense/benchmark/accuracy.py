"""What `swin-dense train --data DIR` reaches in a given time, beside a peer that trains for as long."""

from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib.util import find_spec
from io import StringIO
from itertools import product
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

import torch

from swin_dense.apis.train import train
from swin_dense.benchmark.peers import RCNN, RESNET, UNet
from swin_dense.benchmark.timing import OURS, clock
from swin_dense.config.auto import Hardware, choose_recipe
from swin_dense.data.discover import read_folder
from swin_dense.data.spec import DatasetSpec
from swin_dense.det.metric import COCO_MAX_DETECTIONS
from swin_dense.engine.checkpoints import LAST
from swin_dense.engine.dataset import seed_everything
from swin_dense.errors import UserError
from swin_dense.report.scores import in_words, percentage
from swin_dense.weights.read import read_checkpoint

_SCORES = {'bbox_mAP': 'box AP', 'segm_mAP': 'mask AP', 'mIoU': 'mIoU'}


def accuracy(
    folders: Sequence[Path], minutes: float, seeds: Sequence[int], device: torch.device, only: str | None = None
) -> list[dict]:
    """Print the table, and return for each folder the runs of both contenders, or `only` of 'ours' or 'peers'."""
    specs = [read_folder(folder) for folder in folders]
    for spec in specs:
        spec.raise_on_errors()
        if only != 'ours' and spec.task == 'semantic' and not find_spec('segmentation_models_pytorch'):
            raise UserError('The U-Net needs another package: pip install segmentation-models-pytorch')
    sides, results = [run for side, run in _SIDES.items() if only in (None, side)], []
    for folder, spec in zip(folders, specs, strict=True):
        contenders: dict[str, list[dict]] = {}
        for seed, side in product(seeds, sides):
            started = clock()
            name, steps, metrics = side(spec, minutes, seed, device)
            run = {'seed': seed, 'steps': steps, 'seconds': clock() - started, 'metrics': metrics}
            contenders.setdefault(name, []).append(run)
            quoted = in_words({key: value for key, value in metrics.items() if key in _SCORES})
            print(f'{folder}, seed {seed}, {name}: {quoted}; {steps} steps in {run["seconds"]:.0f} s', flush=True)
        results.append({'suite': 'accuracy', 'title': str(folder), 'minutes': minutes, 'contenders': contenders})
    print(f'\nAfter {minutes:g} minutes: means, with the range over the seeds. Seconds include loading and scoring.')
    print(_table(results))
    return results


def _ours(spec: DatasetSpec, minutes: float, seed: int, device: torch.device) -> tuple[str, int, dict]:
    with TemporaryDirectory() as folder, redirect_stdout(StringIO()):
        metrics = train(None, folder, data=spec.root, minutes=minutes, seed=seed, device=str(device))
        return OURS, read_checkpoint(Path(folder, LAST)).meta['step'], metrics


def _peer(spec: DatasetSpec, minutes: float, seed: int, device: torch.device) -> tuple[str, int, dict]:
    """It trains for the whole time, of which ours also spends some on starting and scoring."""
    resnet, cap = read_checkpoint(RESNET).state_dict, choose_recipe(spec, Hardware())[0].max_detections
    seed_everything(seed)
    peer = (
        UNet(spec, device, resnet)
        if spec.task == 'semantic'
        else RCNN(spec, device, resnet, cap or COCO_MAX_DETECTIONS)
    )
    return peer.name, peer.fit(60 * minutes), peer.score().metrics


_SIDES = {'ours': _ours, 'peers': _peer}


def _table(results: Sequence[dict[str, Any]]) -> str:
    rows = [['data', 'model', 'steps', 'seconds', *_SCORES.values()]]
    for result in results:
        for name, runs in result['contenders'].items():
            costs = [f'{fmean(run[key] for run in runs):.0f}' for key in ('steps', 'seconds')]
            scores = [_spread([percentage(key, run['metrics'].get(key)) for run in runs]) for key in _SCORES]
            rows.append([result['title'], name, *costs, *scores])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return '\n'.join('  ' + '  '.join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _spread(scores: Sequence[float | None]) -> str:
    known = [score for score in scores if score is not None]
    extent = f' ({min(known):.1f} to {max(known):.1f})' if len(known) > 1 else ''
    return f'{fmean(known):.1f}{extent}' if known else ''
