"""Our streamlined layers against diffusers' own."""

import copy

import diffusers
import pytest
import torch

from cpo.backbones import layers

SMALL = {
    "block_out_channels": (8, 16),
    "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
    "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
    "layers_per_block": 1,
    "cross_attention_dim": 8,
    "attention_head_dim": 2,
    "norm_num_groups": 4,
}
ALL = {"ResnetBlock2D", "Transformer2DModel", "BasicTransformerBlock", "Upsample2D"}


@pytest.mark.parametrize(
    ("options", "left"),
    [
        ({}, set()),
        ({"use_linear_projection": True, "transformer_layers_per_block": 2}, set()),
        ({"resnet_time_scale_shift": "scale_shift"}, {"ResnetBlock2D"}),
        ({"act_fn": "gelu"}, {"ResnetBlock2D"}),
        ({"mid_block_scale_factor": 2}, {"ResnetBlock2D"}),
        ({"only_cross_attention": True}, {"Transformer2DModel", "BasicTransformerBlock"}),
    ],
)
@pytest.mark.parametrize("recompute", [False, True])
def test_outputs_and_gradients_are_the_stock_layers(options, left, recompute):
    stock = diffusers.UNet2DConditionModel(**SMALL | options).eval().requires_grad_(False)
    ours = copy.deepcopy(stock)
    layers.streamline(ours)
    if recompute:
        ours.enable_gradient_checkpointing()
    kinds = {type(layer) for layer in ours.modules()}
    assert {kind.__name__ for kind in kinds if kind.__module__ != layers.__name__} & ALL == left
    assert layers.can_double(ours) == ("Transformer2DModel" not in left)

    x, text, direction = torch.randn(2, 4, 6, 4, requires_grad=True), torch.randn(2, 5, 8), torch.randn(2, 4, 6, 4)
    found, expected = (unet(x, torch.tensor([3, 700]), text).sample for unet in (ours, stock))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
    gradients = [torch.autograd.grad(output, x, direction) for output in (found, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)
    with torch.no_grad():
        torch.testing.assert_close(ours(x, torch.tensor([3, 700]), text).sample, found)


@pytest.mark.parametrize("with_gradients", [False, True])
def test_conditions_embedded_in_parts_are_the_stock_layers(monkeypatch, with_gradients):
    monkeypatch.setattr(layers, "CPU_EMBEDDED_PIXELS", 2 * 8**2)
    stock = diffusers.models.controlnets.controlnet.ControlNetConditioningEmbedding(4, 3, (4, 8)).double()
    torch.nn.init.normal_(stock.conv_out.weight)
    ours, conditions = copy.deepcopy(stock), torch.rand(5, 3, 8, 8).double()
    layers.streamline(ours)
    assert type(ours) is layers.ControlNetConditioningEmbedding
    with torch.set_grad_enabled(with_gradients):
        found, expected = ours(conditions), stock(conditions)
    torch.testing.assert_close(found, expected)
    if with_gradients:
        gradients = (
            torch.autograd.grad(y.square().sum(), [*net.parameters()]) for y, net in [(found, ours), (expected, stock)]
        )
        torch.testing.assert_close(*gradients)
