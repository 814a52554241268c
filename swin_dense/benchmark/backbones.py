"""The backbone beside mmdet's, timm's, torchvision's and transformers'."""

from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from statistics import median
from typing import Any

import torch
from torch import nn

from swin_dense.benchmark.contest import OURS, Settings, Work, contest
from swin_dense.engine.devices import autocast
from swin_dense.swin.archs import ARCHS
from swin_dense.swin.model import SwinTransformer
from swin_dense.weights.load import load_weights

_PEERS = ('mmdet', 'timm', 'torchvision', 'transformers')


def backbone(settings: Settings) -> Iterator[dict]:
    peers = [name for name in _PEERS if find_spec(name)]
    if missing := [name for name in _PEERS if name not in peers]:
        print(f'Not installed, so left out: {", ".join(missing)}')
    for size in settings.sizes or [(800, 1216), (224, 224)]:
        for backward in (False, True):
            work = {name: partial(_work, name, size, backward, settings) for name in (OURS, *peers)}
            passes = 'forward and backward' if backward else 'inference'
            yield contest(f'Swin-T {passes}, {settings.batch or 1} x {size[0]}x{size[1]}', work, settings.rounds)


def scaling(settings: Settings) -> Iterator[dict]:
    sizes = {f'{h}x{w}': (h, w) for h, w in settings.sizes or [(448, 448), (896, 896), (1344, 1344), (1792, 1792)]}
    work = {name: partial(_work, OURS, size, False, settings, digest=False) for name, size in sizes.items()}
    result = contest('Swin-T inference against image area', work, settings.rounds)
    times = {name: median(result['contenders'][name]['seconds']) * 1e6 / (h * w) for name, (h, w) in sizes.items()}
    print('  seconds a megapixel: ' + ', '.join(f'{seconds:.2f}' for seconds in times.values()))
    yield result | {'seconds_per_megapixel': times}


def _work(name: str, size: tuple[int, int], backward: bool, settings: Settings, digest: bool = True) -> Work:
    torch.manual_seed(0)
    model, device = _build(name, size).to(settings.device), torch.device(settings.device)
    model.train(backward)

    def prepare(number: int) -> torch.Tensor:
        model.zero_grad()
        generator = torch.Generator().manual_seed(number + 1)
        return torch.randn(settings.batch or 1, 3, *size, generator=generator).to(device)

    def run(images: torch.Tensor) -> Any:
        with torch.set_grad_enabled(backward), autocast(device, settings.precision):
            output = model(images)
        features = [output] if torch.is_tensor(output) else getattr(output, 'feature_maps', output)
        if backward:
            torch.stack([level.float().square().mean() for level in features]).sum().backward()
        return features

    # The other three differ from the official arithmetic at the edges of a map, so only their time is compared.
    if digest and name in (OURS, 'mmdet'):
        return Work(run, prepare, lambda features: [level.detach().float().cpu().numpy() for level in features])
    return Work(run, prepare)


def _build(name: str, size: tuple[int, int]) -> nn.Module:
    if name == 'timm':
        import timm

        return timm.create_model('swin_tiny_patch4_window7_224', features_only=True, img_size=size, drop_path_rate=0)
    if name == 'torchvision':
        from torchvision.models.swin_transformer import SwinTransformer as Torchvision

        width, depths, heads = ARCHS['tiny']
        return Torchvision([4, 4], width, list(depths), list(heads), [7, 7], stochastic_depth_prob=0).features
    if name == 'transformers':
        import transformers

        options: dict[str, Any] = dict(out_indices=[1, 2, 3, 4], drop_path_rate=0.0)
        return transformers.SwinBackbone(transformers.SwinConfig(**options))
    from mmdet.models import SwinTransformer as Stock

    torch.manual_seed(0)
    stock = Stock(drop_path_rate=0)
    if name == 'mmdet':
        return stock
    ours = SwinTransformer(drop_path_rate=0)
    load_weights(ours, stock.state_dict(), 'exact')
    return ours
