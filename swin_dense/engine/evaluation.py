"""Predicting every image of a split once, across all processes."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from mmengine.dist import all_gather_object, broadcast_object_list, get_dist_info, is_main_process
from mmengine.runner import BaseLoop, Runner

from swin_dense.data.spec import Sample
from swin_dense.engine.dataset import FolderDataset
from swin_dense.engine.devices import autocast
from swin_dense.engine.loading import load
from swin_dense.engine.log import progress_bar
from swin_dense.engine.task import Metric, Scores, Task
from swin_dense.inference.result import Result


@dataclass
class Evaluation:
    samples: list[Sample]
    records: list[Any]
    metric: Metric
    scores: Scores


@dataclass
class EvaluationJob:
    task: Task
    dataset: FolderDataset
    metric: Metric
    batch_size: int
    workers: int
    precision: str = 'fp32'
    on_result: Callable[[Sample, Result], None] | None = None


class EvaluationLoop(BaseLoop):
    """`stage` is 'val' or 'test', as in the names of mmengine's hooks."""

    def __init__(self, runner: Runner, job: EvaluationJob, stage: str) -> None:
        super().__init__(runner, dataloader=None)
        self.job, self.stage = job, stage

    def run(self) -> Evaluation:
        self.runner.call_hook(f'before_{self.stage}')
        self.runner.call_hook(f'before_{self.stage}_epoch')
        samples, metric = self.job.dataset.samples, self.job.metric
        records = self.predict()
        scores = [metric.score(samples, records) if is_main_process() else None]
        broadcast_object_list(scores)
        assert scores[0] is not None
        evaluation = Evaluation(samples, records, metric, scores[0])
        self.runner.call_hook(f'after_{self.stage}_epoch', metrics=evaluation.scores.metrics)
        self.runner.call_hook(f'after_{self.stage}')
        return evaluation

    @torch.no_grad()
    def predict(self) -> list[Any]:
        """The metric's record of each image. Shares may be uneven: padding them would count images twice."""
        job, model = self.job, self.runner.model
        if isinstance(model, torch.nn.parallel.DistributedDataParallel):
            model = model.module
        device = next(model.eval().parameters()).device
        rank, processes = get_dist_info()
        share = list(range(rank, len(job.dataset), processes))
        batches = [share[start : start + job.batch_size] for start in range(0, len(share), job.batch_size)]
        records = []
        with (
            closing(load(job.dataset, batches, job.workers, device)) as loader,
            progress_bar('evaluating', len(share)) as bar,
        ):
            for number, (indices, batch) in enumerate(zip(batches, loader, strict=True)):
                self.runner.call_hook(f'before_{self.stage}_iter', batch_idx=number, data_batch=batch)
                with autocast(device, job.precision):
                    outputs = model.test_step(batch)
                self.runner.call_hook(f'after_{self.stage}_iter', batch_idx=number, data_batch=batch, outputs=outputs)
                for index, output in zip(indices, outputs, strict=True):
                    sample, result = job.dataset.samples[index], job.task.to_result(output, job.dataset.spec.classes)
                    records.append((index, job.metric.record(sample, result)))
                    if job.on_result:
                        job.on_result(sample, result)
                bar.update(len(indices))
        return [record for _, record in sorted(chain(*all_gather_object(records)), key=lambda pair: pair[0])]
