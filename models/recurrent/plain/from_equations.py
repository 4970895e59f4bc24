"""One step of a layer that is made from `Equations`, as a plain cell, for `handgrad derive`."""

from torch import Tensor, nn
from torch.nn.functional import linear

from handgrad.models.recurrent.module import RecurrentModule


class EquationsCell(nn.Module):
    """It shares the weights of the layer's first direction, under the same names."""

    def __init__(self, layer: RecurrentModule) -> None:
        super().__init__()
        self.equations, self.hidden_size = layer.equations, layer.hidden_size
        self.suffix = layer.suffixes[0]
        for name, parameter in layer.named_parameters():
            self.register_parameter(name, parameter)

    def _weight(self, name: str) -> Tensor:
        return getattr(self, name + self.suffix)

    def forward(self, x: Tensor, state: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        equations = self.equations
        ax = linear(x, self._weight("weight_ih"), self._weight("bias_ih"))
        ah = linear(state[0], self._weight("weight_hh"), self._weight("bias_hh"))
        known = equations.split_gates(ax, ah) | dict(zip(equations.previous, state, strict=True))
        known |= {name: self._weight(name) for name in equations.parameters}
        results = equations.forward(known)
        return tuple(results[name] for name in equations.states)

    def init_state(self, x: Tensor) -> tuple[Tensor, ...]:
        return tuple(x.new_zeros(len(x), self.hidden_size) for _ in self.equations.states)
