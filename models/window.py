"""An MLP on sequences. It sees the last few steps side by side, and nothing before them."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from handgrad.errors import require_positive
from handgrad.models.data_shape import DataShape
from handgrad.models.reading import reader_for

USUAL_WINDOW = 8  # with an answer at every step; otherwise the window is the whole sequence


class WindowModel(nn.Module):
    def __init__(self, reader: nn.Module, window: int, mlp: nn.Module, every_step: bool) -> None:
        super().__init__()
        self.reader, self.window, self.mlp, self.every_step = reader, window, mlp, every_step

    def forward(
        self, x: Tensor, lengths: Tensor | None = None, side: Tensor | None = None
    ) -> Tensor:
        return self.carry(x, None, lengths, side)[0]

    def carry(
        self,
        x: Tensor,
        state: Tensor | None,
        lengths: Tensor | None = None,
        side: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The output, and the state to go on from: the steps that the next windows reach."""
        x = self.reader(x, side)
        batch, time, features = x.shape
        before = x.new_zeros(batch, self.window - 1, features) if state is None else state
        u = torch.cat([before, x], dim=1)
        span = torch.arange(self.window, device=x.device)
        if self.every_step:
            windows = u[:, torch.arange(time, device=x.device)[:, None] + span]
            y = self.mlp(windows.flatten(0, 1)).reshape(batch, time, -1)
        elif lengths is None:
            y = self.mlp(u[:, -self.window :])
        else:
            places = lengths[:, None] - 1 + span  # (batch, window)
            y = self.mlp(u.gather(1, places[:, :, None].expand(-1, -1, features)))
        return y, u[:, time:]


def on_windows(
    make_network: Callable[[int], nn.Module],
    data_shape: DataShape,
    window: int | None,
    embedding_size: int,
    engine: str,
) -> nn.Module:
    """`make_network(input_size)` gives a network for vectors. Sequences reach it as windows."""
    is_sequence = data_shape.vocabulary or data_shape.padded or data_shape.every_step
    if window is None and not is_sequence:
        return make_network(data_shape.input_size)
    read = "pixels" if len(data_shape.input_shape) == 1 else "rows"
    reader, time, features = reader_for(data_shape, read, embedding_size, engine)
    if window is None:
        window = min(time, USUAL_WINDOW) if data_shape.every_step else time
    require_positive(window=window)
    return WindowModel(reader, window, make_network(window * features), data_shape.every_step)
