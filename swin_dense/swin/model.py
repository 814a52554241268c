"""The stages of a Swin Transformer, and the backbone with one output for each."""

from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from swin_dense.errors import UserError
from swin_dense.fast.accelerator import swin as gathered
from swin_dense.fast.choose import Choice, choose_for_swin, interference
from swin_dense.fast.cpu import swin as chunked
from swin_dense.fast.cuda import swin as fused
from swin_dense.fast.cuda.norm import Residual
from swin_dense.swin.layers import KINDS, PATCH_SIZE, Block, PatchEmbedding, PatchMerging

_FAST_PATHS: dict[str, Any] = {'chunked': chunked, 'triton': fused, 'accelerator': gathered}


class Stage(nn.Module):
    """Blocks that alternate between regular and shifted windows. `downsample` leads to the next stage."""

    def __init__(self, blocks: list[Block], downsample: PatchMerging | None, with_cp: bool, attention: str) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(blocks)
        self.downsample = downsample
        self.with_cp = with_cp
        self.attention = attention
        self.window_size, self.head_width = blocks[0].attn.window_size, blocks[0].attn.head_width

    def choose(self, grid: Tensor) -> Choice:
        return choose_for_swin(self.attention, grid, self.blocks, KINDS, self.window_size, self.head_width)

    def forward(self, grid: Tensor, shift: int) -> Tensor:
        path = self.choose(grid).path
        run = _call if path == 'plain' else _FAST_PATHS[path].run_block
        if self.with_cp and torch.is_grad_enabled():
            # The reentrant form fails under DistributedDataParallel when some parameters are unused.
            run = partial(checkpoint, run, use_reentrant=False)
        x: Any = Residual(grid) if path == 'triton' else grid
        for index, block in enumerate(self.blocks):
            x = run(block, x, shift if index % 2 else 0)
        return x.total() if path == 'triton' else x


def _call(layer: nn.Module, *inputs: Any) -> Tensor:
    return layer(*inputs)


def _run_layer(path: str, layer: nn.Module, x: Tensor) -> Tensor:
    return layer(x) if path == 'plain' or interference([layer], KINDS) else _FAST_PATHS[path].run_layer(layer, x)


class SwinTransformer(nn.Module):
    """Maps (B, in_channels, H, W) images of any size to (B, C * 2^i, ceil(H / 2^(i+2)), ceil(W / 2^(i+2))) features.

    Args:
        embed_dims: C, the width of the first stage.
        out_indices: the stages i whose features are returned.
        use_abs_pos_embed: add a learned embedding of position, resized from that of a `pretrain_img_size` image.
        with_cp: recompute each block in the backward pass, to save memory.
        frozen_stages: -1 trains everything; n >= 0 freezes the embedding and the first n stages.
        attention: 'torch' is the plain path, which defines the results; 'triton' is the fused GPU path;
            'auto' leaves it to `fast.choose`.
    """

    def __init__(
        self,
        embed_dims: int = 96,
        depths: Sequence[int] = (2, 2, 6, 2),
        num_heads: Sequence[int] = (3, 6, 12, 24),
        window_size: int = 7,
        in_channels: int = 3,
        out_indices: Sequence[int] = (0, 1, 2, 3),
        mlp_ratio: float = 4,
        drop_path_rate: float = 0.1,
        use_abs_pos_embed: bool = False,
        pretrain_img_size: int | Sequence[int] = 224,
        with_cp: bool = False,
        frozen_stages: int = -1,
        attention: str = 'auto',
    ) -> None:
        super().__init__()
        widths = [embed_dims * 2**index for index in range(len(depths))]
        _check(widths, num_heads, window_size, out_indices, frozen_stages, drop_path_rate, attention)
        self.window_size = window_size
        self.out_indices = tuple(sorted(set(out_indices)))
        self.out_channels = [widths[index] for index in self.out_indices]
        self.strides = [PATCH_SIZE * 2**index for index in self.out_indices]
        self.frozen_stages = frozen_stages

        self.patch_embed = PatchEmbedding(in_channels, embed_dims)
        sides = (pretrain_img_size,) * 2 if isinstance(pretrain_img_size, int) else pretrain_img_size
        shape = (1, embed_dims, sides[0] // PATCH_SIZE, sides[-1] // PATCH_SIZE)
        self.absolute_pos_embed = nn.Parameter(torch.zeros(shape)) if use_abs_pos_embed else None

        drop_paths = (drop_path_rate * index / max(sum(depths) - 1, 1) for index in range(sum(depths)))
        stages = []
        for width, depth, heads in zip(widths, depths, num_heads, strict=True):
            blocks = [Block(width, heads, window_size, mlp_ratio, next(drop_paths)) for _ in range(depth)]
            stages.append(Stage(blocks, PatchMerging(width) if width != widths[-1] else None, with_cp, attention))
        self.layers = nn.ModuleList(stages)
        for index in self.out_indices:
            self.add_module(f'norm{index}', nn.LayerNorm(widths[index]))

        self._initialise()
        # Freezing must precede DistributedDataParallel, which waits for every gradient that it saw at wrapping.
        for module in self._frozen_modules():
            module.requires_grad_(False).eval()
        if frozen_stages >= 0 and self.absolute_pos_embed is not None:
            self.absolute_pos_embed.requires_grad_(False)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        run = partial(_run_layer, cast(Stage, self.layers[0]).choose(images).path)
        grid = run(self.patch_embed, images)
        if self.absolute_pos_embed is not None:
            grid = grid + F.interpolate(self.absolute_pos_embed, grid.shape[1:3], mode='bicubic').permute(0, 2, 3, 1)
        features = []
        for index, stage in enumerate(self.layers):
            grid = stage(grid, self.shift_for(grid))
            if index in self.out_indices:
                # Contiguous, because compiled mmcv's operators silently misread channels-last maps.
                features.append(run(self.get_submodule(f'norm{index}'), grid).permute(0, 3, 1, 2).contiguous())
            if index == self.out_indices[-1]:
                break
            grid = run(stage.get_submodule('downsample'), grid)
        return tuple(features)

    def choices(self, x: Tensor) -> list[Choice]:
        """The path that each stage takes for tensors like `x`."""
        return [cast(Stage, stage).choose(x) for stage in self.layers]

    def shift_for(self, grid: Tensor) -> int:
        """The shift of every second block. The dense models shift even a map that fits in one window."""
        return self.window_size // 2

    def train(self, mode: bool = True) -> 'SwinTransformer':
        super().train(mode)
        for module in self._frozen_modules():
            module.eval()
        return self

    def _frozen_modules(self) -> list[nn.Module]:
        if self.frozen_stages < 0:
            return []
        norms = [self.get_submodule(f'norm{index}') for index in self.out_indices if index < self.frozen_stages]
        return [self.patch_embed, *list(self.layers)[: self.frozen_stages], *norms]

    def _initialise(self) -> None:
        for name, parameter in self.named_parameters():
            if name.startswith('patch_embed') or 'norm' in name:
                continue
            if name.endswith('.bias'):
                nn.init.zeros_(parameter)
            else:
                # The official normal distribution is cut off at 100 standard deviations, which is no cut at all.
                nn.init.normal_(parameter, std=0.02)


def _check(
    widths: list[int],
    num_heads: Sequence[int],
    window_size: int,
    out_indices: Sequence[int],
    frozen_stages: int,
    drop_path_rate: float,
    attention: str,
) -> None:
    if len(num_heads) != len(widths) or any(width % heads for width, heads in zip(widths, num_heads, strict=True)):
        raise UserError(f'num_heads={num_heads} must divide the widths of the stages, {widths}.')
    if window_size < 1:
        raise UserError(f'window_size={window_size} must be at least 1.')
    if not out_indices or not set(out_indices) <= set(range(len(widths))):
        raise UserError(f'out_indices={out_indices} must name stages from 0 to {len(widths) - 1}.')
    if frozen_stages > len(widths):
        raise UserError(f'frozen_stages={frozen_stages} is more than the {len(widths)} stages.')
    if not 0 <= drop_path_rate < 1:
        raise UserError(f'drop_path_rate={drop_path_rate} must be at least 0 and below 1.')
    if attention not in ('auto', 'torch', 'triton'):
        raise UserError(f"Unknown attention={attention!r}. Choose 'auto', 'torch' or 'triton'.")
