"""UperNet as a graph from images to logits at a quarter of their size."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from mmseg import models
from torch import nn

from swin_dense.inference.export.graph import (
    Graph,
    Normalise,
    Run,
    as_batch,
    compare_maps,
    refuse,
    require,
    sharing_copy,
)
from swin_dense.inference.export.operators import AdaptivePool


def segmenter_graph(network: Any) -> Graph:
    require(network, models.EncoderDecoder)
    require(network.decode_head, models.UPerHead)
    if network.test_cfg.get('mode', 'whole') != 'whole':
        refuse("sliding-window testing (set model.test_cfg.mode=whole, and use predict's --tile)")
    if network.data_preprocessor.test_cfg:
        refuse('padding at test time (model.data_preprocessor.test_cfg)')
    if network.out_channels == 1:
        refuse('a single output channel')
    head = sharing_copy(network.decode_head)
    for branch in head.psp_modules:
        branch[0] = AdaptivePool(branch[0].output_size)
    neck = [network.neck] if network.with_neck else []

    def compare(run: Run, images: np.ndarray) -> Iterator[str]:
        inputs = network.data_preprocessor(as_batch(images))['inputs']
        yield compare_maps(run(images=images), {'logits': network.decode_head(network.extract_feat(inputs))})

    module = nn.Sequential(Normalise(network.data_preprocessor), network.backbone, *neck, head)
    outputs = {'logits': {0: 'batch', 2: 'rows', 3: 'columns'}}
    return Graph(module, outputs, compare, settings={'align_corners': bool(network.align_corners)})
