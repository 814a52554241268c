"""Running the command in other processes, without paying for the imports each time."""

import multiprocessing

import torch

CONTEXT = multiprocessing.get_context('forkserver')
CONTEXT.set_forkserver_preload(['swin_dense.apis.train', 'swin_dense.det.task', 'swin_dense.seg.task'])
_PROGRAM = """
import gc, multiprocessing, os, sys, torch
from swin_dense.cli.main import main
gc.freeze()
os.setpgrp()
os.environ.update(environment)
multiprocessing.set_start_method('fork', force=True)
torch.set_num_threads(1)
sys.exit(main(arguments))
"""


def start(*arguments, **environment):
    names = {'arguments': list(map(str, arguments)), 'environment': {k: str(v) for k, v in environment.items()}}
    process = CONTEXT.Process(target=exec, args=(_PROGRAM, names))
    process.start()
    return process


def finish(*processes):
    for process in processes:
        process.join(240)
        process.kill()
    return [process.exitcode for process in processes]


def training(options, work_dir, *more):
    return ['train', options['config'], '--data', options['data'], '--work-dir', work_dir, '--device', 'cpu', *more]


def read(path):
    return torch.load(path, weights_only=True)


def assert_identical(first, second):
    ours, theirs = read(first)['state_dict'], read(second)['state_dict']
    assert ours.keys() == theirs.keys()
    assert [key for key in ours if not torch.equal(ours[key], theirs[key])] == []
