"""Every option of every operator reaches its kernel through the dispatcher, by name."""

import gc
import weakref
from typing import NamedTuple

import pytest
import torch
from small_models import assert_same

import hcapsnet_ext as ext
from hcapsnet_ext.ops import softmax, squash
from hcapsnet_ext.ops.dynamic import call as dynamic
from hcapsnet_ext.ops.em import call as em
from hcapsnet_ext.runtime import cache, operators

MAP = {"u": (2, 3, 4, 2, 4), "a": (2, 3, 4, 2), "beta_u": (3,), "beta_a": (3,)}
EM_OPTIONS = {
    "iterations": 2,
    "matrix_pose": False,
    "variant": "hahn",
    "inverse_temperature": 0.1,
    "variance_floor": 0.3,
}
# Each function's tensors, and a value other than the default for each of its options.
CALLS = {
    ext.dynamic_routing: (
        {"u": (2, 5, 4), "weight": (5, 3, 2, 4)},
        {
            "iterations": 2,
            "softmax_over": "inputs",
            "mask_after_softmax": True,
            "detach": True,
            "leaky": True,
            "activation": "exponential",
            "squash_k": 0.5,
            "eps": 0.1,
            "return_coupling": True,
            "batch_mean": True,
            "accumulate": False,
        },
    ),
    ext.conv_em_routing: (
        MAP | {"weight": (12, 3, 2, 4)},
        EM_OPTIONS | {"kernel_size": (2, 3), "stride": (3, 2)},
    ),
    ext.class_em_routing: (MAP | {"weight": (2, 3, 2, 2)}, {"add_coordinates": False}),
    ext.squash: ({"s": (2, 5, 4)}, {"activation": "exponential", "squash_k": 0.5, "eps": 0.1, "dim": 1}),
    ext.softmax_coupling: ({"logits": (2, 5, 4)}, {"softmax_over": "inputs", "leaky": True}),
    ext.vote_transform: ({"u": (2, 5, 4), "weight": (5, 3, 2, 2), "c": (2, 5, 3)}, {"matrix_pose": True}),
}


def test_the_cases_name_every_option():
    assert set(CALLS[ext.dynamic_routing][1]) >= set(dynamic.Options._fields)
    assert set(EM_OPTIONS) == set(em.Options._fields)
    assert set(CALLS[ext.squash][1]) == set(squash.Options._fields)
    assert len(CALLS[ext.softmax_coupling][1]) == len(softmax.Options._fields)


class Call(torch.nn.Module):
    def __init__(self, function, names, options):
        super().__init__()
        self.function, self.names, self.options = function, names, options

    def forward(self, *tensors):
        results = self.function(**dict(zip(self.names, tensors, strict=True)), **self.options)
        return results if isinstance(results, tuple) else (results,)


TRACERS = {
    "compile": lambda call, tensors: torch.compile(call, backend="aot_eager", fullgraph=True),
    "export": lambda call, tensors: torch.export.export(call, tensors).module(),
}


def prepared_options():
    """The options of each kernel that has been prepared since the last call, but for what it keeps."""
    found = [entry for entry in cache.entries.values() if isinstance(entry, operators.Prepared)]
    cache.entries.clear()
    kept = (dynamic.Pass, em.Pass)
    return {(x.operator, *(record for record in x.options if not isinstance(record, kept))) for x in found}


@pytest.mark.slow
@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("function", CALLS)
def test_every_option_survives(function, tracer):
    shapes, options = CALLS[function]
    # The kernels fuse batch_mean only without a returned coupling, and an exported program never does.
    variants = [options | {name: False} for name in ("batch_mean", "return_coupling") if name in options]
    for chosen in variants[: 1 if tracer == "export" else 2] or [options]:
        call = Call(function, list(shapes), chosen)
        tensors = tuple(
            torch.rand(shape, dtype=torch.float64, requires_grad=True) for shape in shapes.values()
        )

        def step(model, tensors=tensors):
            results = model(*tensors)
            return results, torch.autograd.grad(sum(result.sin().sum() for result in results), tensors)

        expected, eager_options = step(call), prepared_options()
        assert_same(step(TRACERS[tracer](call, tensors)), expected)
        assert prepared_options() == eager_options != set()


def test_an_option_that_the_schema_lacks_is_refused_at_import():
    class Longer(NamedTuple):
        dim: int
        temperature: float = 1.0

    rules = dict.fromkeys(["describe", "prepare", "saves", "backward", "vmap"])
    with pytest.raises(TypeError, match="temperature"):
        operators.Operator(
            'other(Tensor s, int dim, str build="") -> Tensor', (squash.Tensors, Longer), **rules
        )


@pytest.mark.slow
def test_another_build_does_not_get_this_ones_compiled_code(monkeypatch, tmp_path):
    from torch._dynamo.utils import counters
    from torch._inductor.utils import fresh_cache

    def is_served_from_the_cache():
        torch.compiler.reset()
        counters.clear()
        torch.compile(ext.squash, fullgraph=True)(torch.ones(3, 2))
        return counters["inductor"]["fxgraph_cache_hit"] > 0

    with fresh_cache(dir=tmp_path):
        assert [is_served_from_the_cache() for _ in range(2)] == [False, True]
        monkeypatch.setattr(operators, "BUILD", "another")
        assert not is_served_from_the_cache()


def test_a_repeated_call_is_checked_once_but_an_equal_option_of_another_type_again(monkeypatch):
    u, weight = torch.randn(2, 5, 4), torch.randn(5, 3, 2, 4)
    ext.dynamic_routing(u, weight, 1)
    remembered = dict(cache.entries)
    ext.dynamic_routing(u + 1, weight, 1)
    assert cache.entries == remembered != {}
    for iterations in (True, 1.0):
        with pytest.raises(TypeError, match="integer"):
            ext.dynamic_routing(u, weight, iterations)


@pytest.mark.slow
def test_the_cache_keeps_no_tensor_alive(kind):
    native, _ = kind.twins()
    inputs = native.sample()
    sum(result.sum() for result in native(*inputs)).backward()
    references = [weakref.ref(tensor) for tensor in (*inputs, *native.parameters())]
    del native, inputs
    gc.collect()
    assert cache.entries and not any(reference() is not None for reference in references)
