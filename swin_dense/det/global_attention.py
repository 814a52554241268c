"""HTC++'s extra Transformer block, in which every token of the last stage attends to every other."""

from collections.abc import Sequence

from mmcv.cnn.bricks import DropPath
from mmdet.registry import MODELS
from torch import Tensor, nn
from torch.nn import functional as F

from swin_dense.errors import UserError
from swin_dense.fast.layers import FastLayers
from swin_dense.swin.layers import Mlp

HEAD_WIDTH = 32  # as in every size of Swin


@MODELS.register_module()
class GlobalAttention(nn.Module):
    """A neck, placed before the FPN, that changes the last of its (B, C, H, W) maps and passes the others on."""

    def __init__(self, channels: int, drop_path_rate: float = 0.0) -> None:
        super().__init__()
        if channels % HEAD_WIDTH:
            raise UserError(f'GlobalAttention needs channels to be a multiple of {HEAD_WIDTH}, not {channels}.')
        self.norm1 = nn.LayerNorm(channels)
        self.qkv = nn.Linear(channels, 3 * channels)
        self.proj = nn.Linear(channels, channels)
        self.norm2 = nn.LayerNorm(channels)
        self.mlp = Mlp(channels, 4)
        self.norm = nn.LayerNorm(channels)
        self.drop_path = DropPath(drop_path_rate)
        for layer in (self.qkv, self.proj, self.mlp.fc1, self.mlp.fc2):
            nn.init.normal_(layer.weight, std=0.02)
            nn.init.zeros_(layer.bias)

    def forward(self, features: Sequence[Tensor]) -> tuple[Tensor, ...]:
        *finer, last = features
        tokens = last.flatten(2).transpose(1, 2)  # (B, H * W, C)
        tokens = tokens + self.drop_path(self._attend(self.norm1(tokens)))
        tokens = tokens + self.drop_path(self.mlp(self.norm2(tokens)))
        return (*finer, self.norm(tokens).transpose(1, 2).reshape_as(last).contiguous())

    def _attend(self, tokens: Tensor) -> Tensor:
        heads = self.proj.in_features // HEAD_WIDTH
        query, key, value = self.qkv(tokens).unflatten(2, (3, heads, HEAD_WIDTH)).permute(2, 0, 3, 1, 4).unbind()
        return self.proj(F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2))


@MODELS.register_module()
class FastGlobalAttention(FastLayers, GlobalAttention):
    pass
