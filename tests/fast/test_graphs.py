"""What the cache of CUDA graphs records and keeps. tests/gpu/test_graphs.py runs real ones."""

import copy
import gc
from contextlib import contextmanager
from unittest.mock import Mock

import pytest
import torch
from torch import nn

from swin_dense.fast.cuda.graphs import CudaRecorder, GraphCache, Watch


class Recorder:
    """Like a graph, its stand-in keeps the weight that it saw."""

    def __init__(self, error=0):
        self.error, self.recorded, self.replayed = error, 0, 0

    def __call__(self, model, function, inputs):
        self.recorded += 1
        weight = model.weight.data

        def replay(x):
            self.replayed += 1
            return [x * weight + self.error]

        return replay


@pytest.fixture
def model():
    return nn.PReLU(init=2).eval()


def run(cache, model, sizes):
    for size in sizes:
        x = torch.rand(size)
        assert torch.equal(cache.run(model, lambda x: [x * model.weight], size, [x])[0], x * model.weight)


def test_only_sizes_that_repeat_are_recorded(model):
    cache = GraphCache(recorder := Recorder())
    run(cache, model, [1, 2, 1, 3, 1, 4, 1, 1])
    assert list(cache.graphs) == [1] and (recorder.recorded, recorder.replayed) == (1, 3)
    assert not copy.deepcopy(cache).graphs


def test_a_graph_whose_first_replay_differs_is_dropped_for_good(model):
    cache = GraphCache(recorder := Recorder(error=1e-3))
    run(cache, model, [1] * 9)
    assert not cache.graphs and recorder.recorded == 1


def test_many_sizes_neither_fill_memory_nor_are_recorded_again_and_again(model):
    cache = GraphCache(recorder := Recorder())
    run(cache, model, [*range(1, 31)] * 40)
    assert len(cache.graphs) == 8 and recorder.recorded < 20


@pytest.mark.parametrize('change', ['weight', 'hook', 'training'])
def test_a_changed_model_loses_its_graphs(model, change):
    run(cache := GraphCache(Recorder()), model, [1] * 4)
    if change == 'weight':
        model.weight.data = torch.tensor([5.0])
    elif change == 'hook':
        model.register_forward_hook(lambda *_: None)
    else:
        model.train()
    run(cache, model, [1])
    assert not cache.graphs
    run(cache, model, [1] * 4)
    assert bool(cache.graphs) == (change == 'weight')


def test_the_watch_finds_uploads_and_borrowed_memory():
    cached = torch.ones(3)
    with Watch() as watch:
        (torch.zeros(3) + cached[:3]).exp()
    assert list(watch.borrowed) == [cached.data_ptr()]
    with Watch(), pytest.raises(RuntimeError, match='needs the host'):
        cached.to('meta')


def test_a_recording_has_a_stream_on_its_own_device_and_no_garbage_collection(monkeypatch):
    seen = []

    @contextmanager
    def graph(graph, pool=None, stream=None, **options):
        seen.append((stream, gc.isenabled()))
        yield

    monkeypatch.setattr(torch.cuda, 'graph', graph)
    monkeypatch.setattr(torch.cuda, 'CUDAGraph', Mock)
    monkeypatch.setattr(torch.cuda, 'Stream', lambda device: f'on {device}')
    for device in ('cpu', 'meta'):
        CudaRecorder()(nn.Identity(), lambda x: [x], [torch.ones(1, device=device)])
    assert seen == [('on cpu', False), ('on meta', False)]
    assert gc.isenabled()
