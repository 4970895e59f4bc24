"""torch.nn's interface for a single time step, for any cell."""

from typing import Any

from torch import Tensor, nn

from handgrad.compiler.steps import equal_steps
from handgrad.models.recurrent.driver import outside_compiled_graph, refuse_tracing
from handgrad.models.recurrent.module import RecurrentModule, State


class RecurrentCell(RecurrentModule, nn.RNNCellBase):
    """Subclass this and set `equations`. The arguments are `torch.nn.LSTMCell`'s, and the two
    that `RecurrentLayer` adds.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        engine: str = "auto",
        learn_initial_state: bool = False,
    ) -> None:
        super().__init__(input_size, hidden_size, bias, engine, learn_initial_state)
        self.add_weights("", input_size, device, dtype)
        if not bias:
            self.register_parameter("bias_ih", None)
            self.register_parameter("bias_hh", None)
        self.reset_parameters()

    def forward(self, input: Tensor, hx: State | None = None) -> Any:
        return outside_compiled_graph(self._forward, input, hx)

    def _forward(self, input: Tensor, hx: State | None) -> Any:
        refuse_tracing(self, input)
        given = hx if isinstance(hx, tuple | list) else (hx,)
        for tensor in (input, *given):
            if tensor is not None and tensor.dim() not in (1, 2):
                raise ValueError(
                    f"{self.class_name}: expected 1-D or 2-D input and state, got {tensor.dim()}-D"
                )
        self.check_features(input)
        states = None if hx is None else self.check_state(hx, input.shape[:-1])
        batched = input.dim() == 2
        if not batched:
            input = input[None]
            if states is not None:
                states = tuple(state[None] for state in states)
        _, states = self.run("", input, equal_steps(1, len(input)), states)
        if not batched:
            states = tuple(state[0] for state in states)
        return states[0] if len(states) == 1 else states
