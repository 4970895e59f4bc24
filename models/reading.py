"""Any kind of example as a sequence of vectors: (batch, time, features)."""

import torch
from torch import Tensor, nn

from handgrad.errors import unknown
from handgrad.models.data_shape import DataShape
from handgrad.models.layers import Embedding


class AsSequence(nn.Module):
    """Reads an image by rows or by pixels. A vector is one row, and its numbers are its pixels."""

    def __init__(self, read: str = "rows") -> None:
        super().__init__()
        if read not in ("rows", "pixels"):
            raise unknown("way to read an image", read, ("rows", "pixels"))
        self.read = read

    def forward(self, x: Tensor, side: None = None) -> Tensor:
        if x.dim() == 4:
            x = x.permute(0, 2, 3, 1)  # (batch, height, width, channels)
            return x.flatten(2) if self.read == "rows" else x.flatten(1, 2)
        if x.dim() == 2:
            return x[:, None] if self.read == "rows" else x[:, :, None]
        return x


class Tokens(nn.Module):
    """Each token's vector, followed by the `side` features of its whole sequence."""

    def __init__(self, vocabulary: int, size: int, engine: str = "auto") -> None:
        super().__init__()
        self.embedding = Embedding(vocabulary, size, engine=engine)

    def forward(self, tokens: Tensor, side: Tensor | None = None) -> Tensor:
        x = self.embedding(tokens)
        if side is not None:
            x = torch.cat([x, side[:, None].expand(-1, x.shape[1], -1)], dim=2)
        return x


def reader_for(
    data_shape: DataShape, read: str, embedding_size: int, engine: str
) -> tuple[nn.Module, int, int]:
    """The reader, and the number of steps and of features that it gives."""
    if data_shape.vocabulary:
        tokens = Tokens(data_shape.vocabulary, embedding_size, engine)
        return tokens, data_shape.input_shape[0], embedding_size + data_shape.side_size
    reader = AsSequence(read)
    _, time, features = reader(torch.empty(1, *data_shape.input_shape)).shape
    return reader, time, features
