"""The backbone beside mmdet's, timm's, torchvision's and transformers'."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from statistics import median
from typing import Any

import torch
from torch import nn

from swin_dense.benchmark.timing import OURS, Settings, Work, time_in_turn
from swin_dense.engine.devices import autocast
from swin_dense.swin.archs import find_arch
from swin_dense.swin.model import SwinTransformer
from swin_dense.weights.load import load_weights

_PEERS = ('mmdet', 'timm', 'torchvision', 'transformers')
_CUTS = ((0, 0), (1, 2), (0, 4), (2, 0))  # from the height and the width under --vary, in 32 pixels
_GPU_STEPS = 8  # in a row, so that the CPU can work ahead of the GPU


def backbone(settings: Settings) -> Iterator[dict]:
    peers = [name for name in _PEERS if find_spec(name)]
    if missing := [name for name in _PEERS if name not in peers]:
        print(f'Not installed, so left out: {", ".join(missing)}')
    names = [OURS, *peers, *(f'{name} compiled' for name in peers if settings.compile)]
    for size in settings.sizes or [(800, 1216), (224, 224)]:
        for backward in [True] if settings.backward else [False, True]:
            work = {name: partial(_work, name, size, backward, settings) for name in names}
            passes = 'forward and backward' if backward else 'inference'
            images = f'{settings.batch or 1} x {"up to " if settings.vary else ""}{size[0]}x{size[1]}'
            yield time_in_turn(f'{_title(settings)} {passes}, {images}', work, settings.rounds)


def scaling(settings: Settings) -> Iterator[dict]:
    sizes = {f'{h}x{w}': (h, w) for h, w in settings.sizes or [(448, 448), (896, 896), (1344, 1344), (1792, 1792)]}
    fixed = replace(settings, vary=False)
    work = {name: partial(_work, OURS, size, False, fixed, digest=False) for name, size in sizes.items()}
    result = time_in_turn(f'{_title(settings)} inference against image area', work, settings.rounds)
    times = {name: median(result['contenders'][name]['seconds']) * 1e6 / (h * w) for name, (h, w) in sizes.items()}
    print('  seconds a megapixel: ' + ', '.join(f'{seconds:.2f}' for seconds in times.values()))
    yield result | {'seconds_per_megapixel': times}


def _title(settings: Settings) -> str:
    return f'Swin-{settings.arch[0].upper()}' + (f' (window {settings.window})' if settings.window != 7 else '')


def _work(name: str, size: tuple[int, int], backward: bool, settings: Settings, digest: bool = True) -> Work:
    torch.manual_seed(0)
    device, (library, _, variant) = torch.device(settings.device), name.partition(' ')
    model = _build(library, size, settings).to(device)
    model.train(backward)  # mmdet's returns None
    # Through a function, because `Sequential.compile` would compile torchvision's layers one by one.
    forward = torch.compile(lambda images: model(images), dynamic=settings.vary) if variant == 'compiled' else model

    generator, cuts = torch.Generator().manual_seed(0), _CUTS if settings.vary else _CUTS[:1]
    sizes = [[side - 32 * min(count, side // 160) for side, count in zip(size, cut, strict=True)] for cut in cuts]
    batches = [torch.randn(settings.batch or 1, 3, *sides, generator=generator).to(device) for sides in sizes]
    batches *= _GPU_STEPS // len(batches) if device.type == 'cuda' else 1

    def step(images: torch.Tensor) -> list[torch.Tensor]:
        model.zero_grad()
        with torch.set_grad_enabled(backward), autocast(device, settings.precision):
            output = forward(images)
        features = [output] if torch.is_tensor(output) else getattr(output, 'feature_maps', output)
        values = [level.detach() for level in features]
        if backward:
            torch.autograd.backward(features, values)  # the gradient of half their sum of squares
        return values

    def prepare(number: int) -> None:
        if device.type == 'cuda':
            for images in batches[: len(sizes)]:
                step(images)  # takes back the memory that `finish` gave up, outside the timed part

    def run(_: None) -> list[torch.Tensor]:
        for images in batches[:-1]:
            step(images)
        return step(batches[-1])

    def finish(features: list[torch.Tensor]) -> list | None:
        model.zero_grad()
        torch.cuda.empty_cache()  # One GPU cannot hold the caches of all the contenders.
        # The other three differ from the official arithmetic at the edges of a map, so only their time is compared.
        compared = digest and library in (OURS, 'mmdet')
        return [level[:1].float().cpu().numpy() for level in features] if compared else None

    if variant == 'compiled':
        finish(step(batches[0]))  # Here all the contenders compile at the same time.
    return Work(run, prepare, finish, len(batches))


def _build(library: str, size: tuple[int, int], settings: Settings) -> nn.Module:
    (width, depths, heads), window = find_arch(settings.arch), settings.window
    shape: dict[str, Any] = dict(depths=depths, num_heads=heads, window_size=window, drop_path_rate=0.0)
    if library == 'timm':
        import timm

        shape |= dict(embed_dim=width, img_size=size, strict_img_size=not settings.vary)
        return timm.create_model('swin_tiny_patch4_window7_224', features_only=True, **shape)
    if library == 'torchvision':
        from torchvision.models.swin_transformer import SwinTransformer as Torchvision

        return Torchvision([4, 4], width, list(depths), list(heads), [window] * 2, stochastic_depth_prob=0).features
    if library == 'transformers':
        import transformers

        shape |= dict(embed_dim=width, out_indices=[1, 2, 3, 4])
        return transformers.SwinBackbone(transformers.SwinConfig(**shape))
    from mmdet.models import SwinTransformer as Stock

    torch.manual_seed(0)
    stock = Stock(embed_dims=width, **shape)
    if library == 'mmdet':
        return stock
    ours = SwinTransformer(width, **shape)
    load_weights(ours, stock.state_dict(), 'exact')
    return ours
