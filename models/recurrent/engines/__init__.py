"""The engines that run a cell through time."""

import torch
from torch import Tensor

from handgrad.compiler.steps import Steps
from handgrad.models.recurrent.engines import bridge, compiled
from handgrad.models.recurrent.engines.call import Call, Operands, Recorder
from handgrad.models.recurrent.engines.choice import ENGINES, available, choose, without_kernels
from handgrad.models.recurrent.equations import Equations

__all__ = ["ENGINES", "available", "run"]


def run(
    asked: str,
    equations: Equations,
    steps: Steps,
    operands: Operands,
    recorder: Recorder | None,
) -> tuple[str, Tensor, tuple[Tensor, ...]]:
    """The name of the engine that ran, h for every row, and the final states."""
    device, dtype = operands.W_hh.device, operands.W_hh.dtype
    autocast = bridge.autocasting(device) and dtype != torch.float64
    _check(operands, device, dtype, autocast)
    _check_shapes(operands, len(equations.gates))
    name, engine, programs, version = choose(asked, equations, operands, steps.count)
    dtype = torch.get_autocast_dtype(device.type) if autocast else dtype
    call = Call(equations, steps, asked, recorder, programs, version, dtype)
    if engine is compiled and not compiled.is_ready(call, operands):
        name, engine, programs, _ = without_kernels(asked, equations, steps.count, version)
        call = call._replace(programs=programs)
    if dtype.itemsize >= 4:
        output, final, _ = bridge.run(engine, call, operands)
        return name, output, final
    # Half precision drifts over many steps, so engines get float32 and the results are rounded.
    with bridge.without_autocast(device):
        operands = operands.map(Tensor.float)
        output, final, _ = bridge.run(engine, call, operands)
    return name, output.to(dtype), tuple(state.to(dtype) for state in final)


def _check_shapes(operands: Operands, gates: int) -> None:
    """A weight can be given another shape, and a compiled kernel would read past its end."""
    x, W_ih, W_hh, b_ih, b_hh, W_hr, per_unit, initial = operands
    inputs, h_size, hidden = x.shape[1], initial[0].shape[1], initial[-1].shape[1]
    rows = gates * hidden
    expected: list[tuple[Tensor | None, tuple[int, ...]]] = [
        (W_ih, (rows, inputs)),
        (W_hh, (rows, h_size)),
        (b_ih, (rows,)),
        (b_hh, (rows,)),
        (W_hr, (h_size, hidden)),
    ]
    for vector in per_unit:
        expected.append((vector, (hidden,)))
    for state in initial[1:]:
        expected.append((state, (initial[0].shape[0], hidden)))
    for tensor, shape in expected:
        if tensor is not None and tensor.shape != shape:
            raise RuntimeError(f"expected a parameter of shape {shape}, got {tuple(tensor.shape)}")
    if (b_ih is None) != (b_hh is None):
        raise RuntimeError("expected both bias vectors or neither, got one")


def _check(operands: Operands, device: torch.device, dtype: torch.dtype, autocast: bool) -> None:
    for tensor in operands.flat():
        if tensor is None:
            continue
        if tensor.device != device:
            raise RuntimeError(f"expected input and state on device {device}, got {tensor.device}")
        if tensor.dtype != dtype and not (autocast and tensor.is_floating_point()):
            raise RuntimeError(f"expected input and state of dtype {dtype}, got {tensor.dtype}")
