"""A small seeded network of each routing learns as well on the kernels as on the reference."""

import pytest
import torch
from layer_cases import KINDS, Classifier, fit, on_backend, patterns, trained, training_set
from torch import nn

from hcapsnet_ext import ClassEMCapsules, ConvEMCapsules, PrimaryMatrixCapsules

pytestmark = pytest.mark.slow

on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@on_each_device
@pytest.mark.parametrize("name", KINDS)
def test_one_layer(device, name):
    _, on_reference = trained(name)
    model = on_backend(Classifier(KINDS[name]), "native").to(device)
    on_kernels = fit(model, *(x.to(device) for x in training_set(name)), steps=200, rate=1e-2)
    assert on_reference > 0.6 and on_kernels > on_reference - 0.1


class MatrixNetwork(nn.Module):
    """Its first EM layer has few inputs to an output, so one vote often dominates."""

    def __init__(self):
        super().__init__()
        self.primary = PrimaryMatrixCapsules(16, 4)
        self.conv = ConvEMCapsules(4, 16, 4, 16, 3, variant="hahn")
        self.classes = ClassEMCapsules(4, 16, 10, 16, variant="hahn")

    def forward(self, x):
        return self.classes(*self.conv(*self.primary(x)))[1]


@on_each_device
def test_stacked_em_layers(device):
    torch.manual_seed(0)
    model, data = MatrixNetwork(), patterns((16, 4, 4), 200, torch.Generator().manual_seed(1), classes=10)
    on_reference, on_kernels = (
        fit(on_backend(model, backend).to(device), *(x.to(device) for x in data), steps=600, rate=3e-3)
        for backend in ("reference", "native")
    )
    assert on_reference > 0.6 and on_kernels > on_reference - 0.1
