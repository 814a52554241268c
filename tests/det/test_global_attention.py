import torch
from torch import nn

from swin_dense.det.global_attention import GlobalAttention


def test_is_a_standard_transformer_layer_on_the_last_map_only():
    torch.manual_seed(0)
    block = GlobalAttention(64, drop_path_rate=0.5).eval()
    for parameter in block.parameters():
        nn.init.normal_(parameter, std=0.3)
    layer = nn.TransformerEncoderLayer(64, 2, 256, 0, 'gelu', batch_first=True, norm_first=True)
    layer.self_attn.in_proj_weight, layer.self_attn.in_proj_bias = block.qkv.weight, block.qkv.bias
    layer.self_attn.out_proj, layer.linear1, layer.linear2 = block.proj, block.mlp.fc1, block.mlp.fc2
    layer.norm1, layer.norm2 = block.norm1, block.norm2

    finer, last = torch.randn(2, 32, 6, 10), torch.randn(2, 64, 3, 5)
    outputs = block((finer, last))
    assert outputs[0] is finer and outputs[1].shape == last.shape
    torch.testing.assert_close(outputs[1].flatten(2).mT, block.norm(layer(last.flatten(2).mT)))
