#!/usr/bin/env python3
"""Train one config of each mmdet and mmseg family for two steps, score it, and predict from its checkpoint alone."""

import argparse
import faulthandler
import gc
import json
import multiprocessing
import os
import re
import sys
import tempfile
import traceback
from collections.abc import Iterator
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import swin_dense
import swin_dense.det.task
import swin_dense.seg.task
from swin_dense.apis.evaluate import evaluate
from swin_dense.apis.train import train
from swin_dense.compat.noise import hide_known_warnings
from swin_dense.config.read import read_config
from swin_dense.data.synthetic import make_instances, make_semantic
from swin_dense.det.families import Trait, traits

# Tracking, text-prompted and panoptic families, and folders of shared settings.
LEFT_OUT = re.compile(r'.*(track|sort|_vis|reid|glip|grounding_dino|panoptic_fpn|/san|/_base_|/common|track_rcnn)')
# Where the first config by `_preference` lacks what the family is known for, or needs more than a folder.
CHOSEN = {
    'mmdet/cascade_rpn': '*_faster-rcnn*',
    'mmdet/centernet': 'centernet_r18-dcnv2*',
    'mmdet/detectors': 'detectors_htc-r50*',
    'mmdet/gcnet': '*r50-gcb*',
    'mmdet/guided_anchoring': 'ga-faster*',
    'mmdet/libra_rcnn': 'libra-faster*',
    'mmdet/nas_fpn': '*nasfpn*',
    'mmdet/pisa': 'mask-rcnn*',
    'mmdet/simple_copy_paste': '*scp*',
    'mmdet/yolox': 'yolox_s*',
    'mmseg/segmenter': '*vit-t_mask*',
    'mmseg/swin': '*tiny*ade20k*',
}
# Sizes are divided by this. Some networks need their whole input, or sizes that halve evenly.
SHRINK = {'LRASPPHead': 1, 'SSDVGG': 1, 'CornerNet': 4, 'NASFPN': 5, 'FPG': 5}
SIZES = ('scale', 'scales', 'img_scale', 'crop_size', 'size', 'img_size', 'random_size_range', 'stride', 'max_size')
MOST = dict(num=16, num_queries=20, max_per_img=20, max_per_image=20, num_points=256, num_layers=4, num_workers=0)
MOST |= dict(lr=1e-5)  # Two steps leave no room for the warm-up.
MOST |= dict(score_thr=0, filter_thr=0)  # An untrained model must find something, or no mask would be made.


def _preference(path: Path) -> tuple:
    name = path.name
    light = re.search(r'swin-t|tiny|r18|r50|hr18|w18|[-_]t[-_]|[-_]b0', name)
    return 'tta' in name, 'swin' not in name, not light, len(name), name


def families() -> dict[str, str]:
    found = {}
    for library in ('mmdet', 'mmseg'):
        for folder in sorted((Path(find_spec(library).origin).parent / '.mim' / 'configs').iterdir()):
            family = f'{library}/{folder.name}'
            if not LEFT_OUT.fullmatch(family):
                paths = folder.glob(CHOSEN.get(family, '*') + '.py')
                found[family] = f'{library}::{folder.name}/{min(paths, key=_preference).name}'
    return found


def _smaller(size: Any, factor: int) -> Any:
    if isinstance(size, list | tuple):
        return type(size)(_smaller(side, factor) for side in size)
    return max(64, round(size / factor / 32) * 32) if isinstance(size, int) and size >= 128 and factor > 1 else size


def cheap_options(value: Any, factor: int, path: str = '') -> Iterator[tuple[str, Any]]:
    """The `--cfg-options` for small images, few boxes, shallow backbones and random first weights."""
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        starts = key in ('pretrained', 'load_from', 'teacher_ckpt', 'init_cfg')
        if starts and (isinstance(item, str) or 'checkpoint' in str(item)):
            yield f'{path}{key}', None
        elif key in SIZES and _smaller(item, factor) != item:
            yield f'{path}{key}', _smaller(item, factor)
        elif key in MOST and isinstance(item, int | float):
            yield f'{path}{key}', min(item, MOST[key])
        elif key == 'out_indices' and value.get('num_layers') in range(MOST['num_layers'] + 1, 99):
            yield f'{path}{key}', tuple(range(MOST['num_layers']))[-len(item) :]
        elif key == 'depths' and 'Swin' in value['type']:
            yield f'{path}{key}', [2] * len(item)
        elif key == 'stage_blocks':
            yield f'{path}{key}', [1] * len(item)
        elif isinstance(item, dict | list):
            yield from cheap_options(item, factor, f'{path}{key}.')


def make_data(folder: Path) -> None:
    sizes = dict(train=4, val=1, size=(192, 256))
    make_semantic(folder / 'mmseg', **sizes)
    make_instances(folder / 'mmdet', **sizes)
    for path in make_instances(folder / 'one_class', **sizes).rglob('*.json'):
        content = json.loads(path.read_text())
        content['categories'] = [{'id': 1, 'name': 'shape'}]
        content['annotations'] = [item | {'category_id': 1} for item in content['annotations']]
        path.write_text(json.dumps(content))


def try_config(name: str, data: Path, work_dir: Path) -> str:
    """Return the kind of model that passed."""
    settings = read_config(name).to_dict()
    library = settings['default_scope']
    factor = next((SHRINK[kind] for kind in SHRINK if repr(kind) in str(settings['model'])), 8)
    one_class = Trait.ONE_CLASS in traits(settings['model']) if library == 'mmdet' else False
    shared = dict(
        data=data / ('one_class' if one_class else library),
        cfg_options=dict(cheap_options(settings, factor)),
        device='cpu',
    )
    batch = sum(settings['train_dataloader'].get('sampler', {}).get('source_ratio', [2]))
    trained = train(name, work_dir, iters=2, batch_size=batch, **shared)
    scored = evaluate(name, work_dir / 'last.pth', work_dir / 'test', **shared)
    model = swin_dense.load(work_dir / 'last.pth', device='cpu')
    result = model(next(shared['data'].rglob('*.jpg')))
    if not (trained and scored):
        raise ValueError(f'Training reported {list(trained)}, and testing {list(scored)}.')
    if (model.task == 'instances') != (result.rles is not None):
        raise ValueError(f'A model of {model.task} gave {result}.')
    if (model.task == 'instances') != any('segm' in metric for metric in scored):
        raise ValueError(f'A model of {model.task} was scored with {list(scored)}.')
    if (result.labels if result.label_map is None else result.label_map).max(initial=0) >= len(model.class_names):
        raise ValueError('It predicted a class that the data does not have.')
    return model.task


def _child(name: str, data: Path, work_dir: Path, log: Path) -> None:
    with log.open('w') as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    faulthandler.enable()
    hide_known_warnings()
    try:
        print(try_config(name, data, work_dir))
    except Exception as error:
        traceback.print_exc()
        sys.exit(f'{type(error).__name__}: {" ".join(str(error).split()):.200}')


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('names', nargs='*', help='families, such as mmdet/dino, or configs, by path or as mmdet::...')
    parser.add_argument('--logs', type=Path, default=Path('work_dirs/sweep'), help='folder for one log per family')
    arguments, known, failures = parser.parse_args(), families(), 0
    names = arguments.names or list(known)
    for module in ('torch._dynamo', 'matplotlib.pyplot', 'mmdet.apis', 'mmseg.apis', 'mmdet.engine', 'mmseg.engine'):
        import_module(module)  # once, and not in each fork
    gc.freeze()
    arguments.logs.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as data:
        make_data(Path(data))
        for name in names:
            config, log = known.get(name, name), arguments.logs / (re.sub(r'\W+', '_', name) + '.txt')
            with tempfile.TemporaryDirectory() as work_dir:
                # A fork shares the imports, and keeps one family's crash or leftovers from the next.
                child = multiprocessing.get_context('fork').Process(
                    target=_child, args=(config, Path(data), Path(work_dir), log)
                )
                child.start()
                child.join()
            failures += bool(child.exitcode)
            last = log.read_text().strip().rpartition('\n')[2] if child.exitcode >= 0 else f'signal {-child.exitcode}'
            print('FAIL' if child.exitcode else 'pass', name, config.rpartition('/')[2], last, sep='  ', flush=True)
    print(f'{len(names) - failures} of {len(names)} passed. The logs are in {arguments.logs}.')
    return int(failures > 0)


if __name__ == '__main__':
    sys.exit(main())
