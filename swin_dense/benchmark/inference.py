"""From files to results: beside stock mmdet and mmseg on each runtime, and `predict` beside its model's own time."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from typing import Any

import torch
from mmengine.config import Config

from swin_dense.apis.load import load
from swin_dense.apis.predict import Predictor
from swin_dense.benchmark.sides import batch_reader, build_side, data_config, same_results, weights_file
from swin_dense.benchmark.timing import OURS, Settings, Work, time_in_turn
from swin_dense.config.data import read_data
from swin_dense.config.task import task_of
from swin_dense.engine.devices import autocast
from swin_dense.inference.base import Options
from swin_dense.inference.jobs import plan_jobs
from swin_dense.inference.result import Result

_PHOTOGRAPHS, _WARM_UP, _DRAWN_OBJECTS = 200, 3, 10


@dataclass
class Case:
    """One model at one size."""

    name: str
    options: dict[str, Any]
    weights: Path
    images: list[str]
    settings: Settings

    def config(self) -> Config:
        config = data_config(self.name, self.settings)
        config.merge_from_dict(self.options)
        return config

    def paths(self, number: int) -> list[str]:
        """A batch repeats one image, because mmseg tests only images of one size together."""
        return [self.images[number % len(self.images)]] * (self.settings.batch or 1)

    def load(self, precision: str | None = None) -> Any:
        return load(self.weights, self.name, self.settings.device, self.options, precision or self.settings.precision)


def _case(name: str, size: tuple[int, int] | None, settings: Settings) -> Case:
    samples = read_data(data_config(name, settings), ('val',)).splits['val']
    if any(other.startswith('stock-') for other in settings.also):  # They are compiled for one size.
        samples = [x for x in samples if (x.height, x.width) == (samples[0].height, samples[0].width)]
    options = {'test_dataloader.dataset.pipeline.1.scale': size[::-1]} if size else {}
    return Case(name, options, weights_file(name, settings), [str(sample.path) for sample in samples], settings)


def inference(settings: Settings) -> Iterator[dict]:
    sizes: Sequence[tuple[int, int] | None] = settings.sizes or (None,)
    for name in settings.models or ['cascade_swin_t_coco', 'upernet_swin_t_ade20k', 'htcpp_swin_b_coco']:
        for size in sizes:
            case = _case(name, size, settings)
            work = {OURS: partial(_ours, case), 'stock': partial(_stock, case)} | dict(_others(case))
            fitted = f', fitted into {size[0]}x{size[1]}' if size else ''
            result = time_in_turn(f'{name}: from file to result{fitted}', work, settings.rounds, same_results)
            if {'ours-int8', 'stock-openvino'} <= work.keys():
                times = (result['contenders'][side]['seconds'] for side in ('stock-openvino', 'ours-int8'))
                print(f'  stock-openvino / ours-int8: {median(a / b for a, b in zip(*times, strict=True)):.2f}')
            yield result


def _others(case: Case) -> Iterator[tuple[str, Callable[[], Work]]]:
    """Files are exported here, so that a contender's peak memory is that of running one."""
    settings = case.settings
    eager = {'ours-fp32': partial(_ours, case, 'fp32'), 'stock-compile': partial(_stock, case, True)}
    yield from ((name, eager[name]) for name in settings.also if name in eager)
    if not (names := [name for name in settings.also if name not in eager]):
        return
    from swin_dense.benchmark import runtimes  # needs the export extra

    files = {name: settings.scratch / f'{name}.onnx' for name in ('stock', 'ours', 'int8')}
    sides = {name.partition('-')[0] for name in names}
    if 'stock' in sides:
        runtimes.export_stock(case.config(), case.weights, case.images[0], files['stock'])
    if 'ours' in sides:
        runtimes.export_ours(case.name, case.weights, case.options, files['ours'])
    for name in names:
        side, _, runtime = name.partition('-')
        if side == 'stock':
            arguments = files['stock'], case.config, case.weights, case.paths, settings
            yield name, partial(runtimes.stock_on, runtime, *arguments)
        elif runtime == 'int8':
            runtimes.quantise_ours(files['ours'], case.images[:2], files['int8'])
            yield name, partial(runtimes.ours_on, None, files['int8'], None, case.paths, settings)
        else:
            yield name, partial(runtimes.ours_on, runtime, files['ours'], settings.precision, case.paths, settings)


def _ours(case: Case, precision: str | None = None) -> Work:
    return Work(partial(case.load(precision), batch_size=case.settings.batch or 1), case.paths, lambda found: found[0])


def _stock(case: Case, compiled: bool = False) -> Work:
    config, model = build_side('stock', case.config(), case.weights, case.settings.device)
    read, task = batch_reader(config), task_of(config)
    if compiled:  # The layers, with their weights taken as constants. What follows them branches on the data.
        options: Any = {'freezing': True}
        model.extract_feat = torch.compile(model.extract_feat, dynamic=False, options=options)
        for head in filter(None, (getattr(model, name, None) for name in ('decode_head', 'rpn_head', 'bbox_head'))):
            head.forward = torch.compile(head.forward, dynamic=False, options=options)

    @torch.no_grad()
    def run(paths: list[str]) -> list:
        with autocast(torch.device(case.settings.device), case.settings.precision):
            return model.eval().test_step(read(paths))

    def digest(outputs: list) -> Result:
        return task.to_result(outputs[0], task.default_classes(config))

    return Work(run, case.paths, digest)


def predict(settings: Settings) -> Iterator[dict]:
    for name in settings.models or ['cascade_swin_t_lite', 'upernet_swin_t_lite']:
        case, folder, count = _case(name, None, settings), settings.scratch / 'photographs', settings.images
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        sources = enumerate(islice(cycle(case.images), count or _PHOTOGRAPHS))
        case.images = [str(shutil.copy(path, folder / f'{number}{Path(path).suffix}')) for number, path in sources]
        work = {'the model alone': partial(_model_alone, case), 'predict': partial(_command, case)}
        yield time_in_turn(f'{name}: {len(case.images)} images, from files to overlays', work, settings.rounds)


def _of_round(case: Case, number: int) -> list[str]:
    return case.images if number >= 0 else case.images[:_WARM_UP]


def _model_alone(case: Case) -> Work:
    """From decoded images to results."""
    model = case.load()

    def run(images: list) -> None:
        for _ in model.stream(images, batch_size=case.settings.batch, progress=False):
            pass

    return Work(run, lambda number: list(map(model.reader.read, _of_round(case, number))))


def _command(case: Case) -> Work:
    """All that `swin-dense predict` does once the model is loaded."""
    model, out = case.load(), case.settings.scratch / 'predictions'
    # Untrained scores are low, and the usual threshold would leave nothing to draw.
    scores = sorted(model(case.images[0]).scores.tolist())[-_DRAWN_OBJECTS:]
    options = Options(score_threshold=scores[0] if scores else None, batch_size=case.settings.batch)

    def prepare(number: int) -> list[Path]:
        shutil.rmtree(out, ignore_errors=True)
        return list(map(Path, _of_round(case, number)))

    return Work(lambda paths: Predictor(model, out, plan_jobs(paths, out, print), options, None, True).run(), prepare)
