import itertools

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

from hcapsnet_ext import (
    ConvCapsules,
    EMCapsules,
    PrimaryCapsules,
    PrimaryMatrixCapsules,
    RoutingCapsules,
    dynamic_routing,
    squash,
)
from hcapsnet_ext.layers.primary import _grouped

TYPES, DIM, HEIGHT, WIDTH = 3, 4, 2, 5


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    ("order", "index", "numbers"),
    [
        ("channels_last", (1 * WIDTH + 3) * TYPES + 2, lambda x: x[2 * DIM : 3 * DIM, 1, 3]),
        ("type_major", (2 * HEIGHT + 1) * WIDTH + 3, lambda x: x[2 * DIM : 3 * DIM, 1, 3]),
        ("dim_major", (2 * HEIGHT + 1) * WIDTH + 3, lambda x: x[2::TYPES, 1, 3]),
        ("flat", 7, lambda x: x.flatten()[7 * DIM : 8 * DIM]),
    ],
)
def test_primary_orders(order, index, numbers, memory_format):
    features = torch.randn(2, TYPES * DIM, HEIGHT, WIDTH).contiguous(memory_format=memory_format)
    layer = PrimaryCapsules(DIM, order=order, squash_k=0.5, eps=0.1)
    u = layer(features)
    assert u.shape == (2, TYPES * HEIGHT * WIDTH, DIM)
    assert_close(u[1, index], squash(numbers(features[1]), squash_k=0.5, eps=0.1))
    assert layer(features[:0]).shape == (0, *u.shape[1:])


def test_primary_groups_channels_last_input_without_a_copy():
    features = torch.randn(2, 16, 3, 3).contiguous(memory_format=torch.channels_last)
    assert _grouped(features, 8, "channels_last").data_ptr() == features.data_ptr()


def test_primary_capsules_may_straddle_the_pixels_of_a_raw_image():
    assert PrimaryCapsules(8)(torch.randn(2, 3, 32, 32)).shape == (2, 384, 8)


def test_primary_convolution_equals_parallel_convolutions():
    parallel = [nn.Conv2d(2, TYPES, 3, stride=2, padding=1) for _ in range(DIM)]
    layer = PrimaryCapsules(
        DIM, in_channels=2, capsule_types=TYPES, kernel_size=3, stride=2, padding=1, order="dim_major"
    )
    layer.conv.load_state_dict(
        {name: torch.cat([getattr(conv, name) for conv in parallel]) for name in ("weight", "bias")}
    )
    images = torch.randn(2, 2, 7, 9)
    assert_close(layer(images), squash(torch.stack([conv(images).flatten(1) for conv in parallel], -1)))


def route_one_window(layer, capsules, top, left, **options):
    """Route the taps of one window that lie inside the map."""
    weight = layer.routing.weight.unflatten(0, (*layer.kernel_size, -1))
    inputs, matrices = [], []
    for row, column in itertools.product(*map(range, layer.kernel_size)):
        y, x = top + row * layer.dilation[0], left + column * layer.dilation[1]
        if 0 <= y < capsules.shape[2] and 0 <= x < capsules.shape[3]:
            inputs.append(capsules[:, :, y, x])
            matrices.append(weight[row, column])
    return dynamic_routing(torch.cat(inputs, 1), torch.cat(matrices), 2, backend="reference", **options)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("softmax_over", ["outputs", "inputs"])
@pytest.mark.parametrize(
    ("window", "margins"),
    [
        ({"kernel_size": 3, "padding": "valid"}, (0, 0)),
        ({"kernel_size": (3, 2), "stride": (2, 3), "padding": (2, 1), "dilation": (2, 1)}, (2, 1)),
        ({"kernel_size": (2, 3), "padding": "same", "dilation": (1, 2)}, (0, 2)),
    ],
)
def test_conv_routes_each_window_without_its_padding(window, margins, softmax_over):
    layer = ConvCapsules(2, 3, 4, 5, **window, iterations=2, softmax_over=softmax_over, dtype=torch.float64)
    capsules = torch.randn(2, 2, 4, 5, 3, dtype=torch.float64, requires_grad=True)
    got = layer(capsules)
    height, width = nn.Conv2d(1, 1, **window)(torch.zeros(1, 4, 5)).shape[1:]
    windows = [
        route_one_window(
            layer,
            capsules,
            y * layer.stride[0] - margins[0],
            x * layer.stride[1] - margins[1],
            softmax_over=softmax_over,
        )
        for y, x in itertools.product(range(height), range(width))
    ]
    want = torch.stack(windows, 2).unflatten(2, (height, width))
    assert_close(got, want)
    inputs = (capsules, layer.routing.weight)
    assert_close(torch.autograd.grad(got.sum(), inputs), torch.autograd.grad(want.sum(), inputs))


def test_conv_padding_has_no_coupling():
    v, coupling = ConvCapsules(2, 3, 4, 5, 3, padding=1, return_coupling=True)(torch.randn(1, 2, 4, 4, 3))
    assert v.shape == (1, 4, 4, 4, 5)
    taps_inside = torch.tensor([2.0, 3, 3, 2])
    assert_close(coupling[0].sum((-2, -1)), 2 * torch.outer(taps_inside, taps_inside))


def test_conv_layers_stack_and_take_an_empty_batch():
    stack = nn.Sequential(ConvCapsules(2, 3, 4, 5, 3), ConvCapsules(4, 5, 1, 2, 2, stride=2))
    assert stack(torch.randn(0, 2, 6, 8, 3)).shape == (0, 1, 2, 3, 2)


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_every_result_can_be_viewed(backend):
    conv = ConvCapsules(2, 3, 4, 5, 3, padding=1, backend=backend)
    results = [
        *conv(torch.randn(2, 2, 4, 4, 3), return_coupling=True),
        *conv.routing(torch.randn(18, 2, 3).transpose(0, 1), return_coupling=True),
        PrimaryCapsules(2, order="dim_major", backend=backend)(torch.randn(2, 4, 3, 3)),
    ]
    assert [result.is_contiguous() for result in results] == [True] * 5


@pytest.mark.parametrize("order", ["channels_last", "type_major", "dim_major", "flat"])
@pytest.mark.parametrize("size", [(6,), (1, 3, 2)], ids=["signal", "volume"])
def test_primary_capsules_of_other_shapes_are_those_of_an_image(size, order):
    layer, image = PrimaryCapsules(DIM, order=order), torch.randn(2, TYPES * DIM, 2, 3)
    assert_close(layer(image.view(2, -1, *size)), layer(image))


@pytest.mark.parametrize(
    ("order", "channels"),
    [
        ("channels_last", slice(DIM, 2 * DIM)),
        ("type_major", slice(DIM, 2 * DIM)),
        ("dim_major", slice(1, None, TYPES)),
    ],
)
def test_primary_capsules_can_keep_their_positions(order, channels):
    features = torch.randn(2, TYPES * DIM, 2, 3, 5)
    capsules = PrimaryCapsules(DIM, order=order, flatten=False)(features)
    assert_close(capsules[:, 1], squash(features[:, channels].movedim(1, -1)))


@pytest.mark.parametrize(
    ("size", "window"),
    [
        ((7,), {"kernel_size": (3,), "stride": 2, "padding": 2, "dilation": 2}),
        (
            (3, 4, 5),
            {"kernel_size": (2, 1, 3), "stride": (1, 2, 1), "padding": (1, 0, 2), "dilation": (1, 1, 2)},
        ),
    ],
    ids=["signal", "volume"],
)
def test_one_iteration_over_the_inputs_is_a_convolution_divided_by_the_taps_inside(size, window):
    layer = ConvCapsules(2, 3, 4, 5, **window, iterations=1, softmax_over="inputs", activation=None)
    capsules = torch.randn(2, 2, *size, 3)
    convolve = getattr(nn.functional, f"conv{len(size)}d")
    steps = {name: window[name] for name in ("stride", "padding", "dilation")}
    kernel = torch.einsum("ptjed->jetdp", layer.routing.weight.unflatten(0, (-1, 2)))
    sums = convolve(capsules.movedim(-1, 2).flatten(1, 2), kernel.reshape(20, 6, *layer.kernel_size), **steps)
    taps = convolve(torch.ones(1, 2, *size), torch.ones(1, 2, *layer.kernel_size), **steps)
    assert_close(layer(capsules), (sums / taps).unflatten(1, (4, 5)).movedim(2, -1))


@pytest.mark.parametrize("axes", [1, 2, 3])
def test_primary_and_convolutional_capsules_feed_each_other(axes):
    kernel, features = (2,) * axes, torch.randn(2, 1, *[3] * axes)
    model = nn.Sequential(
        PrimaryCapsules(4, in_channels=1, capsule_types=2, kernel_size=kernel, flatten=False),
        ConvCapsules(2, 4, 3, 4, kernel, padding="same"),
        nn.Flatten(1, -2),
        RoutingCapsules(3 * 2**axes, 4, 5, 6),
    )
    assert model(features).shape == (2, 5, 6)
    assert_close(torch.fx.symbolic_trace(model)(features), model(features))
    poses = PrimaryMatrixCapsules(1, 2, 4, kernel)(features)
    v, act = ConvCapsules(2, 4, 3, 4, kernel, routing=EMCapsules)(*poses)
    assert v.shape == (2, 3, *[1] * axes, 4) and act.shape == v.shape[:-1]


@pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")
@pytest.mark.parametrize(
    "change",
    [
        lambda module: prune.l1_unstructured(module, "weight", 0.5),
        nn.utils.weight_norm,
        parametrizations.weight_norm,
        lambda module: setattr(module, "weight", nn.Parameter(torch.ones(2, 4, 5, 3))),
    ],
)
def test_a_change_to_a_convolutions_weight_is_sent_to_its_routing(change):
    conv, capsules = ConvCapsules(2, 3, 4, 5, 1), torch.randn(1, 2, 1, 1, 3)
    with pytest.raises((AttributeError, ValueError), match=r"conv\.routing|\(routing\)"):
        change(conv)
    assert list(conv.state_dict()) == ["routing.weight"]
    change(conv.routing)
    assert_close(conv(capsules)[:, :, 0, 0], dynamic_routing(capsules[:, :, 0, 0], conv.routing.weight))
