"""Each kind of layer learns from its default initial weights, alone and stacked."""

import itertools
from functools import partial

import pytest
import torch
from torch import nn

import hcapsnet_ext as ext

CLASSES, DIM = 4, 8
KINDS = {
    "dynamic": ext.RoutingCapsules,
    "sigmoid": partial(ext.RoutingCapsules, coupling=torch.sigmoid),
    "attention": ext.AttentionCapsules,
    "kmeans": ext.KMeansCapsules,
    "self": ext.SelfRoutingCapsules,
    "inverted": ext.InvertedCapsules,
    "em": partial(ext.EMCapsules, matrix_pose=False),
}


class Stack(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.layers, self.readout = nn.ModuleList(layers), nn.Linear(layers[-1].out_dim, 1)

    def forward(self, u, mask=None):
        state = (u, u.norm(dim=-1)) if self.layers[0].has_activations else (u,)
        for layer in self.layers:
            results, mask = layer(*state, mask), None
            state = results if layer.has_activations else (results,)
        if isinstance(layer, ext.InvertedCapsules):
            return self.readout(results)[..., 0].sigmoid()
        return results[1] if layer.has_activations else results.norm(dim=-1)


def accuracy_after(steps, rate, model, draw):
    """``draw(count)`` gives new inputs and their labels."""
    optimiser = torch.optim.Adam(model.parameters(), rate, fused=True)
    for _ in range(steps):
        *inputs, labels = draw(16)
        optimiser.zero_grad()
        ext.MarginLoss()(model(*inputs), labels).backward()
        optimiser.step()
    *inputs, labels = draw(100)
    with torch.no_grad():
        return (model(*inputs).argmax(1) == labels).float().mean().item()


def patterns(inputs, dim=DIM, length=0.6):
    """A noisy pattern for each class. As after a ReLU, all of them have much in common."""
    centres = torch.randn(CLASSES, inputs, dim)

    def draw(count):
        labels = torch.arange(count) % CLASSES
        features = (1 + centres[labels] + 0.3 * torch.randn(count, inputs, dim)).relu()
        return length * nn.functional.normalize(features, dim=-1), labels

    return draw


def texts(longest):
    """Padded embeddings of 5 to ``longest`` words, of which every other one names the class."""
    words = ext.squash(torch.randn(50, DIM))

    def draw(count):
        labels = torch.arange(count) % CLASSES
        tokens = torch.randint(CLASSES, len(words), (count, longest))
        tokens[:, ::2] = labels[:, None]
        return words[tokens], torch.arange(longest) < torch.randint(5, longest + 1, (count, 1)), labels

    return draw


def text_model(kind, hidden):
    counts = itertools.pairwise((None, *hidden, CLASSES))
    return Stack(*(KINDS[kind](i, DIM, j, DIM, share_weights=None if i else "inputs") for i, j in counts))


@pytest.mark.slow
@pytest.mark.parametrize("counts", [(6,), (64,), (64, 16, 8)], ids=["few", "many", "stacked"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_fixed_number_of_inputs(kind, counts):
    layers = [KINDS[kind](i, DIM, j, DIM) for i, j in itertools.pairwise((*counts, CLASSES))]
    assert accuracy_after(60, 1e-2, Stack(*layers), patterns(counts[0])) > 0.9


@pytest.mark.slow
@pytest.mark.parametrize(
    ("longest", "hidden"), [(8, ()), (200, ()), (200, (8,))], ids=["few", "many", "stacked"]
)
@pytest.mark.parametrize("kind", ["dynamic", "kmeans", "inverted"])  # attention and self need a fixed count
def test_padded_sequences(kind, longest, hidden):
    assert accuracy_after(40, 3e-3, text_model(kind, hidden), texts(longest)) > 0.9


@pytest.mark.parametrize("hidden", [(), (8,)], ids=["many", "stacked"])
def test_em_on_padded_sequences(hidden):
    """Its activations follow the votes' variance, so it learns more slowly and needs many words."""
    assert accuracy_after(100, 1e-2, text_model("em", hidden), texts(200)) > 0.9


def test_wide_inputs_that_were_regrouped_from_several_capsules():
    model = Stack(ext.RoutingCapsules(38, 32, CLASSES, 8, iterations=2))
    assert accuracy_after(60, 3e-3, model, patterns(38, dim=32, length=1.8)) > 0.9


@pytest.mark.parametrize(
    ("sizes", "std"),
    [((1152, 8, 32, 16), 0.2951037), ((32, 16, 32, 16), 1.0970204), ((32, 16, 10, 16), 0.5471147)],
)
def test_the_layers_of_the_stacked_recipes_start_as_they_did(sizes, std):
    weight = ext.RoutingCapsules(*sizes).weight
    torch.manual_seed(0)
    torch.testing.assert_close(weight, std * torch.randn(weight.shape), rtol=1e-5, atol=0)
