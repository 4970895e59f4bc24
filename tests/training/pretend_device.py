"""A device that computes on the CPU, but is as strict as a GPU and notes each wait for the host.

Importing this file registers the device with torch for good, so it needs a process of its own.
Each of its tensors wraps a CPU tensor. As on CUDA, an operation raises if devices mix, autocast
runs torch.nn's recurrent layers in float16, and there is a separate random generator.
"""

import traceback
from functools import partial
from types import SimpleNamespace
from weakref import WeakSet

import lightning
import torch
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import SingleDeviceStrategy
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten
NAME = "pretend"

# `waits` lists where the host has waited. Without `float64`, the device stands for Apple's MPS.
state = SimpleNamespace(waits=[], float64=True, pinned=WeakSet(), random=torch.Generator())


class Backend:
    """What `torch.cuda` is for CUDA."""

    is_initialized = is_available = staticmethod(lambda: True)
    _is_in_bad_fork = staticmethod(lambda: False)
    current_device = staticmethod(lambda: 0)
    device_count = staticmethod(lambda: 1)
    get_amp_supported_dtype = staticmethod(lambda: [torch.float16, torch.bfloat16])
    manual_seed_all = staticmethod(lambda seed: state.random.manual_seed(seed + 1))
    get_rng_state = staticmethod(lambda device: state.random.get_state())
    set_rng_state = staticmethod(lambda new, device: state.random.set_state(new))


_setup_privateuseone_for_python_backend(NAME, Backend())
DEVICE = torch.device(NAME, 0)
torch.autograd.set_multithreading_enabled(False)  # A device's own thread can abort the process.

# The host must wait for the result of these, or for its shape.
WAITING = {aten._local_scalar_dense, aten.equal, aten.allclose, aten.nonzero, aten.masked_select}
WAITING |= {aten.bincount, aten._unique2, aten.unique_dim, aten.unique_consecutive}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


def wait(why):
    frames = [frame for frame in traceback.extract_stack() if frame.filename != __file__]
    state.waits.append(f"{why} at {frames[-1].filename}:{frames[-1].lineno}")


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        if values.dtype == torch.float64 and not state.float64:
            raise TypeError("this device has no float64")
        tensor = torch.Tensor._make_wrapper_subclass(
            cls,
            values.shape,
            strides=values.stride(),
            storage_offset=values.storage_offset(),
            dtype=values.dtype,
            device=DEVICE,
        )
        tensor.values_on_cpu = values
        return tensor

    def __repr__(self):
        return f"OnDevice({self.values_on_cpu})"

    def __reduce_ex__(self, protocol):
        return self.detach().cpu().__reduce_ex__(protocol)

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return run(operation, *args, **kwargs or {})


def unwrapped(value, seen):
    """`value` with CPU tensors in place of the device's. Every tensor in it is added to `seen`."""
    if isinstance(value, torch.Tensor):
        seen.append(value)
        return value.values_on_cpu if isinstance(value, OnDevice) else value
    if isinstance(value, list | tuple):
        return [unwrapped(item, seen) for item in value]
    return torch.device("cpu") if isinstance(value, torch.device) else value


def wrapped(result, arguments):
    if isinstance(result, list | tuple):
        return type(result)(wrapped(item, arguments) for item in result)
    if not isinstance(result, torch.Tensor):
        return result
    for argument in arguments:
        if isinstance(argument, OnDevice) and argument.values_on_cpu is result:
            return argument  # The operation worked in place.
    return OnDevice(result)


def note_copy(source, to_device, non_blocking):
    if isinstance(source, OnDevice):
        if not to_device:
            wait("a copy to the host")
    elif not non_blocking or source.untyped_storage() not in state.pinned:
        wait("a copy that blocks, or is from pageable memory")


def check(operation, args, tensors):
    """Note a wait, and raise if devices mix."""
    allowed_on_cpu = []
    if operation.overloadpacket in WAITING or operation is aten.repeat_interleave.Tensor:
        wait(operation)
    elif operation.overloadpacket in INDEXING:
        allowed_on_cpu = [index for index in args[1] if index is not None]
        if any(index.is_cpu or index.dtype == torch.bool for index in allowed_on_cpu):
            wait("indexing by a mask, or by a CPU tensor")
    elif operation.overloadpacket is aten._pack_padded_sequence:
        allowed_on_cpu = [args[1]]
    for tensor in tensors:
        is_written = tensor is args[0] and operation._schema.is_mutable
        is_scalar = tensor.dim() == 0 and not is_written
        if tensor.is_cpu and not is_scalar and not any(tensor is t for t in allowed_on_cpu):
            raise RuntimeError(f"{operation} got tensors on two devices, {NAME} and cpu")


def run(operation, *args, **kwargs):
    tensors = []
    cpu_args = unwrapped(args, tensors)
    cpu_kwargs = {name: unwrapped(value, tensors) for name, value in kwargs.items()}
    if operation is aten.copy_.default:
        note_copy(args[1], isinstance(args[0], OnDevice), non_blocking=any(args[2:]))
        operation(*cpu_args)
        return args[0]
    if operation is aten._to_copy.default and kwargs.get("device", DEVICE).type == "cpu":
        note_copy(args[0], to_device=False, non_blocking=False)
        return operation(*cpu_args, **cpu_kwargs | {"non_blocking": False, "pin_memory": False})
    check(operation, args, tensors)
    if torch.Tag.nondeterministic_seeded in operation.tags:
        hosts_state = torch.get_rng_state()
        torch.set_rng_state(state.random.get_state())
        result = operation(*cpu_args, **cpu_kwargs)
        state.random.set_state(torch.get_rng_state())
        torch.set_rng_state(hosts_state)
    else:
        result = operation(*cpu_args, **cpu_kwargs)
    if operation is aten._pack_padded_sequence.default:
        return OnDevice(result[0]), result[1]
    if torch.Tag.inplace_view in operation.tags:  # It changes the shape of its argument.
        return return_and_correct_aliasing(operation, args, kwargs, args[0])
    return wrapped(result, tensors)


def pin_memory(tensor):
    pinned = tensor.clone()
    state.pinned.add(pinned.untyped_storage())
    return pinned


torch.Tensor.pin_memory = pin_memory


def copy_from(source, target, non_blocking=False):
    return run(aten.copy_.default, target, source, non_blocking)


def lstm_cell(from_x, from_h, c, bias_x=None, bias_h=None):
    gates = from_x + from_h if bias_x is None else from_x + from_h + bias_x + bias_h
    i, f, g, o = gates.chunk(4, dim=1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c, gates


def gru_cell(from_x, from_h, h, bias_x=None, bias_h=None):
    if bias_x is not None:
        from_x, from_h = from_x + bias_x, from_h + bias_h
    (r_x, z_x, n_x), (r_h, z_h, n_h) = from_x.chunk(3, dim=1), from_h.chunk(3, dim=1)
    z, n = (z_x + z_h).sigmoid(), (n_x + (r_x + r_h).sigmoid() * n_h).tanh()
    return (1 - z) * n + z * h, from_x


def autocast(operation, dtype, *args):
    def cast(value):
        if isinstance(value, list):
            return [cast(item) for item in value]
        if torch.is_tensor(value) and value.is_floating_point():
            return value.to(dtype or torch.get_autocast_dtype(NAME))
        return value

    args = cast(list(args))
    with torch.autocast(NAME, enabled=False):
        return operation(*args)


kernels, fallbacks = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
# These make a tensor from nothing, so no `OnDevice` is there to take the call.
for factory in (aten.empty.memory_format, aten.empty_strided.default, aten.eye.default):
    kernels.impl(factory, partial(run, factory), "PrivateUse1")
for factory in (aten.arange.default, aten.arange.start, aten.arange.start_step):
    kernels.impl(factory, partial(run, factory), "PrivateUse1")
kernels.impl(aten.tril_indices.default, partial(run, aten.tril_indices.default), "PrivateUse1")
kernels.impl("_copy_from", copy_from, "PrivateUse1")
# Off the CPU, torch.nn's layers call these two, which the CPU lacks.
kernels.impl("_thnn_fused_lstm_cell", lstm_cell, "AutogradPrivateUse1")
kernels.impl("_thnn_fused_gru_cell", gru_cell, "AutogradPrivateUse1")
fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
for product in (aten.linear.default, aten.matmul.default, aten.conv2d.default):
    kernels.impl(product, partial(autocast, product, None), "AutocastPrivateUse1")
for layer in (aten.lstm.input, aten.lstm.data, aten.gru.input, aten.gru.data):
    kernels.impl(layer, partial(autocast, layer, torch.float16), "AutocastPrivateUse1")


class Accelerator(CPUAccelerator):
    def setup_device(self, device):
        pass


def Trainer(*, accelerator, devices, precision, plugins, strategy="auto", **options):
    """Lightning's `Trainer`, which also takes this device's name as its accelerator."""
    if accelerator == NAME:
        accelerator, strategy = Accelerator(), SingleDeviceStrategy(DEVICE)
        options["inference_mode"] = False  # A wrapper cannot be a view in inference mode.
        if precision.endswith("mixed"):
            scaler = torch.amp.GradScaler(NAME) if precision == "16-mixed" else None
            plugins, precision = [*plugins, MixedPrecision(precision, NAME, scaler)], None
    return lightning.Trainer(
        accelerator=accelerator,
        devices=devices,
        precision=precision,
        plugins=plugins,
        strategy=strategy,
        **options,
    )
