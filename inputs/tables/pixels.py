"""Rows whose columns are the pixels of an image."""

import re
from math import isqrt, prod

import numpy as np

from handgrad.errors import UserError
from handgrad.inputs.tables.roles import Roles

PIXEL_NAME = re.compile(r"pix(el)?[ _]?\d+(_\d+)?|px[ _]?\d+|\d+x\d+", re.IGNORECASE)
FEWEST_UNNAMED = 400  # fewer columns of bytes may be counts


def image_shape(asked: str, roles: Roles) -> list[int]:
    """(channels, height, width), or nothing. `asked` is data.image."""
    count, side = len(roles.numbers), isqrt(len(roles.numbers))
    only_numbers = not roles.categories and not roles.text
    square = only_numbers and side >= 4 and side**2 == count
    if asked == "none":
        return []
    if asked == "auto":
        return [1, side, side] if square and _look_like_pixels(roles) else []
    if asked == "square" and square:
        return [1, side, side]
    shape = [1, *map(int, asked.split("x"))][-3:] if re.fullmatch(r"\d+(x\d+){1,2}", asked) else []
    if not (shape and only_numbers and prod(shape) == count):
        others = len(roles.categories) + bool(roles.text)
        raise UserError(
            f"the inputs are {count:,} columns of numbers and {others} others, which make no "
            f"{asked} image: set data.image=HEIGHTxWIDTH or CHANNELSxHEIGHTxWIDTH, with other "
            "columns in data.ignore, or use model=mlp"
        )
    return shape


def _look_like_pixels(roles: Roles) -> bool:
    if all(PIXEL_NAME.fullmatch(column.name) for column in roles.numbers):
        return True
    if len(roles.numbers) < FEWEST_UNNAMED:
        return False
    names = {re.sub(r"\d+", "", column.name) for column in roles.numbers}
    values = np.stack([column.quantities[:200] for column in roles.numbers])
    return len(names) == 1 and values.max() > 200 and bool(np.isin(values, range(256)).all())
