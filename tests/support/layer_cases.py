"""Every routing layer at its own defaults, in the situations that training brings about."""

import copy
import functools
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

import hcapsnet_ext as ext

CLASSES = 5
EM_LAYERS = (ext.EMCapsules, ext.ConvEMCapsules, ext.ClassEMCapsules)


@dataclass(frozen=True)
class Kind:
    make: partial
    capsules: tuple  # the shape of one sample's u

    def layer(self):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            return self.make()


def dense(layer, in_dim=8, out_dim=8, **options):
    return Kind(partial(layer, 16, in_dim, CLASSES, out_dim, **options), (16, in_dim))


KINDS = {
    "dynamic": dense(ext.RoutingCapsules),
    "dynamic-shared": dense(ext.RoutingCapsules, share_weights="inputs"),
    "dynamic-conv": Kind(partial(ext.ConvCapsules, 2, 8, CLASSES, 8, 3), (2, 3, 4, 8)),
    "attention": dense(ext.AttentionCapsules),
    "self": dense(ext.SelfRoutingCapsules),
    "inverted": dense(ext.InvertedCapsules),
    "inverted-matrix": dense(ext.InvertedCapsules, 16, 16, matrix_pose=True),
    **{
        f"kmeans-{similarity}": dense(ext.KMeansCapsules, similarity=similarity)
        for similarity in ("dot", "cosine", "pearson", "tanimoto")
    },
    "em-vectors": dense(ext.EMCapsules, 6, 7, matrix_pose=False, variant="hahn"),
}
for variant in ("gritzman", "hahn", "yang"):
    KINDS |= {
        f"em-{variant}": dense(ext.EMCapsules, 16, 16, variant=variant),
        f"em-conv-{variant}": Kind(
            partial(ext.ConvEMCapsules, 2, 16, CLASSES, 16, 3, variant=variant), (2, 3, 4, 16)
        ),
        f"em-class-{variant}": Kind(
            partial(ext.ClassEMCapsules, 3, 16, CLASSES, 16, variant=variant), (3, 3, 3, 16)
        ),
    }


def takes_activations(layer):
    return isinstance(layer, (ext.SelfRoutingCapsules, *EM_LAYERS))


def on_backend(model, backend):
    model = copy.deepcopy(model)
    for module in model.modules():
        if hasattr(module, "backend"):
            module.backend = backend
    return model


def patterns(shape, count, generator, classes=CLASSES):
    """Noisy copies of one random pattern for each class, and their classes."""
    centres = torch.randn(classes, *shape, generator=torch.Generator().manual_seed(7))
    labels = torch.arange(count) % classes
    return centres[labels] + 0.5 * torch.randn(count, *shape, generator=generator), labels


class Classifier(nn.Module):
    """One routing layer, behind a learned map that needs its inputs' gradients."""

    def __init__(self, kind):
        super().__init__()
        self.layer, size = kind.layer(), kind.capsules[-1]
        self.pose = nn.Parameter(torch.eye(size))
        self.gate = nn.Parameter(torch.linspace(-1, 1, size))

    def inputs(self, x):
        u = x @ self.pose
        if takes_activations(self.layer):
            return u, (x @ self.gate).sigmoid()
        return (ext.reference.squash(u),)

    def forward(self, x):
        result = self.layer(*self.inputs(x))
        if isinstance(result, tuple):
            scores = result[1]
        else:  # a normalised capsule has no length to speak of
            scores = (
                result[..., 0].sigmoid()
                if isinstance(self.layer, ext.InvertedCapsules)
                else result.norm(dim=-1)
            )
        return scores.reshape(len(x), CLASSES, -1).mean(-1)


def fit(model, x, labels, steps, rate):
    """Train with the spread loss, and return the share of x that is then classified right."""
    optimiser, generator = torch.optim.Adam(model.parameters(), rate), torch.Generator().manual_seed(0)
    for _ in range(steps):
        batch = torch.randint(len(x), (16,), generator=generator)
        optimiser.zero_grad()
        ext.SpreadLoss()(model(x[batch]), labels[batch], 0.2).backward()
        optimiser.step()
    with torch.no_grad():
        return (model(x).argmax(1) == labels).float().mean().item()


@functools.cache
def trained(name):
    """A classifier after 200 steps on the reference, and its accuracy."""
    model = on_backend(Classifier(KINDS[name]), "reference")
    return model, fit(model, *training_set(name), steps=200, rate=1e-2)


def training_set(name):
    return patterns(KINDS[name].capsules, 100, torch.Generator().manual_seed(1))


def fresh(name, generator):
    layer = KINDS[name].layer()
    u = torch.randn(3, *KINDS[name].capsules, generator=generator)
    if takes_activations(layer):
        return layer, [u, torch.rand(u.shape[:-1], generator=generator)]
    return layer, [ext.reference.squash(u)]


def one_vote_dominates(name, generator):
    layer, inputs = fresh(name, generator)
    quiet = inputs[-1]  # the activations, or else the capsules themselves
    quiet.view(3, inputs[0].shape[1:-1].numel(), -1)[:, torch.arange(inputs[0].shape[1:-1].numel()) != 1] *= (
        1e-7
    )
    return layer, inputs


def saturated_couplings(name, generator):
    layer, inputs = fresh(name, generator)
    with torch.no_grad():
        for key, parameter in layer.named_parameters():
            if key.endswith("weight"):
                parameter.copy_(10 * torch.randn(parameter.shape, generator=generator))
    return layer, inputs


def activations_near_0_and_1(name, generator):
    layer, inputs = fresh(name, generator)
    extreme = (12 * torch.randn(inputs[0].shape[:-1], generator=generator)).sigmoid()
    if len(inputs) == 1:  # a capsule's length is its activation
        return layer, [nn.functional.normalize(inputs[0], dim=-1) * extreme[..., None]]
    if hasattr(layer, "beta_a"):
        layer.beta_a.data = torch.linspace(-4000, 4000, CLASSES)
    return layer, [inputs[0], extreme]


def after_training(name, generator):
    model, _ = trained(name)
    with torch.no_grad():
        return model.layer, list(model.inputs(patterns(KINDS[name].capsules, 3, generator)[0]))


SITUATIONS = [fresh, one_vote_dominates, saturated_couplings, activations_near_0_and_1, after_training]
