"""Pairs the parameters of two modules number by number, by value, whatever their names and layouts."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from hcapsnet_ext.accelerate.differences import Outcome


def _joined(tensors: list[Tensor]) -> Tensor:
    return torch.cat([torch.zeros(0), *(tensor.detach().flatten().cpu() for tensor in tensors)])


class Pairing:
    """Equal numbers get equal random replacements, so a port stays a port with new parameters."""

    def __init__(self, old: nn.Module, new: nn.Module, *used: set[str]) -> None:
        self._parameters = [
            {f"`{name}`": value for name, value in module.named_parameters() if f"`{name}`" in names}
            for module, names in zip((old, new), used, strict=True)
        ]
        ordered = [_joined(list(each.values())).sort() for each in self._parameters]
        values, self._orders = ordered[0].values, [each.indices for each in ordered]
        if not torch.equal(values, ordered[1].values):
            raise AssertionError(
                f"the parameters that new uses ({len(ordered[1].values)} numbers) are not a rearrangement of "
                f"those that old uses ({len(values)} numbers). Copy old's into new first, as from_weight does"
            )
        distinct, self._groups, counts = values.unique_consecutive(return_inverse=True, return_counts=True)
        self._tied = (counts > 1)[self._groups].nonzero()[:, 0]
        self._noise = torch.randn(len(distinct), generator=torch.Generator().manual_seed(2))[self._groups]

    @torch.no_grad()
    def fill(self, deviation: float) -> None:
        for parameters, order in zip(self._parameters, self._orders, strict=True):
            numbers = torch.empty_like(self._noise).index_copy_(0, order, deviation * self._noise)
            for parameter, part in zip(parameters.values(), _split(numbers, parameters), strict=True):
                parameter.copy_(part.view(parameter.shape))

    def aligned(self, old: Outcome, new: Outcome) -> tuple[Outcome, Outcome]:
        """Both outcomes, with the gradients of the inputs and of old's parameters in the same order."""
        orders, gradients = [], []
        for outcome, parameters, order in zip((old, new), self._parameters, self._orders, strict=True):
            gradients.append(_joined([outcome.gradients[name] for name in parameters]))
            # Equal numbers, as in a bias of zeros, are paired by the rank of their gradients.
            by_gradient = self._tied[gradients[-1][order[self._tied]].argsort()]
            by_group = by_gradient[self._groups[by_gradient].argsort(stable=True)]
            orders.append(order.index_copy(0, self._tied, order[by_group]))
        moved = torch.empty_like(gradients[0]).index_copy_(0, orders[0], gradients[1][orders[1]])
        names = self._parameters[0]
        return _with(old, gradients[0], names), _with(new, moved, names)


def _split(numbers: Tensor, parameters: Mapping[str, Tensor]) -> tuple[Tensor, ...]:
    return numbers.split([parameter.numel() for parameter in parameters.values()]) if parameters else ()


def _with(outcome: Outcome, numbers: Tensor, parameters: Mapping[str, Tensor]) -> Outcome:
    of_inputs = {name: gradient for name, gradient in outcome.gradients.items() if not name.startswith("`")}
    return outcome._replace(
        gradients=of_inputs | dict(zip(parameters, _split(numbers, parameters), strict=True))
    )
