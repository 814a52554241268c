"""What `swin-dense train --data DIR` reaches in a given time, beside a peer that trains for as long."""

from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib.util import find_spec
from io import StringIO
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

import torch

from swin_dense.apis.train import train
from swin_dense.benchmark.peers import RCNN, RESNET, UNet
from swin_dense.benchmark.timing import OURS, clock
from swin_dense.data.discover import read_folder
from swin_dense.data.spec import DatasetSpec
from swin_dense.det.metric import COCO_MAX_DETECTIONS
from swin_dense.engine.checkpoints import LAST
from swin_dense.engine.dataset import seed_everything
from swin_dense.errors import UserError
from swin_dense.report.scores import in_words, percentage
from swin_dense.weights.layouts import Weights
from swin_dense.weights.read import read_checkpoint

_SCORES = {'bbox_mAP': 'box AP', 'segm_mAP': 'mask AP', 'mIoU': 'mIoU'}


def accuracy(folders: Sequence[Path], minutes: float, seeds: Sequence[int], device: torch.device) -> list[dict]:
    """Print the table, and return for each folder the runs of both contenders."""
    specs = [read_folder(folder) for folder in folders]
    for spec in specs:
        spec.raise_on_errors()
        if spec.task == 'semantic' and not find_spec('segmentation_models_pytorch'):
            raise UserError('The U-Net needs another package: pip install segmentation-models-pytorch')
    resnet, results = read_checkpoint(RESNET).state_dict, []
    for folder, spec in zip(folders, specs, strict=True):
        contenders: dict[str, list[dict]] = {}
        for seed in seeds:
            for name, run in _compare(spec, minutes, seed, device, resnet).items():
                contenders.setdefault(name, []).append({'seed': seed} | run)
                quoted = {key: value for key, value in run['metrics'].items() if key in _SCORES}
                print(f'{folder}, seed {seed}, {name}: {in_words(quoted)}', flush=True)
        results.append({'suite': 'accuracy', 'title': str(folder), 'minutes': minutes, 'contenders': contenders})
    print(f'\nAfter {minutes:g} minutes: means, with the range over the seeds. Seconds include loading and scoring.')
    print(_table(results))
    return results


def _compare(spec: DatasetSpec, minutes: float, seed: int, device: torch.device, resnet: Weights) -> dict[str, dict]:
    with TemporaryDirectory() as folder, redirect_stdout(StringIO()):
        started = clock()
        metrics = train(None, folder, data=spec.root, minutes=minutes, seed=seed, device=str(device))
        seconds, meta = clock() - started, read_checkpoint(Path(folder, LAST)).meta
    runs = {OURS: {'steps': meta['step'], 'seconds': seconds, 'metrics': metrics}}

    started, cap = clock(), meta['config'].get('max_detections') or COCO_MAX_DETECTIONS
    spec = read_folder(spec.root, held_out=meta['held_out']) if spec.made_split else spec
    seed_everything(seed)
    peer = UNet(spec, device, resnet) if spec.task == 'semantic' else RCNN(spec, device, resnet, cap)
    steps, metrics = peer.fit(60 * minutes), peer.score().metrics
    return runs | {peer.name: {'steps': steps, 'seconds': clock() - started, 'metrics': metrics}}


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
