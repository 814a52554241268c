"""Cases for the trial's children, whose kernels go wrong in every way. Only folding in fp16 deserves to pass."""

import os
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch

from swin_dense.fast.choose import SWITCH
from swin_dense.fast.cuda import launch
from tests.pretend.device import NAME, install

install()


def slow():
    time.sleep(0.03)


def hang():
    Path(os.environ['SWIN_DENSE_CACHE'], 'hanging').touch()
    time.sleep(1000)


def cases(kernel, plain, device):
    def work():
        is_on = os.environ[SWITCH] == '1'
        if is_on:
            with suppress(ImportError):
                launch._kernel('no.kernel')  # which counts as a launch
        return [torch.ones(3, device=device) + ((kernel if is_on else plain)() or 0)]

    return [('three ones', work)]


def slow_unless_fp16():
    if not (torch.is_autocast_enabled(NAME) and torch.get_autocast_dtype(NAME) == torch.float16):
        time.sleep(0.06)


CASES = {
    'Swin blocks': partial(cases, slow, list),
    'RoIAlign': partial(cases, slow, list),
    'NMS': partial(cases, os.abort, list),
    'box coding': partial(cases, hang, list),
    'label maps': partial(cases, lambda: 0.01, list),
    'batch norm folding': partial(cases, slow_unless_fp16, slow),
}
