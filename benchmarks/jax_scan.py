"""The layer-norm LSTM as a jitted scan in JAX. It is timed only where JAX is installed."""

from typing import Any

import jax
import jax.numpy as jnp
from torch import Tensor, nn

from handgrad.benchmarks.measure import Work


def _normalised(a: Any) -> Any:
    centred = a - a.mean(-1, keepdims=True)
    return centred * jax.lax.rsqrt((centred**2).mean(-1, keepdims=True) + 1e-5)


def _outputs(w: dict[str, Any], x: Any, inputs_first: bool) -> Any:
    def from_input(x: Any) -> Any:
        return _normalised(x @ w["W.weight"].T) * w["norm_x.weight"] + w["b"]

    def step(state: tuple[Any, Any], given: Any) -> tuple[tuple[Any, Any], Any]:
        h, c = state
        a = given if inputs_first else from_input(given)
        a = a + _normalised(h @ w["U.weight"].T) * w["norm_h.weight"]
        f, i, o, g = jnp.split(a, 4, axis=1)
        c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(_normalised(c) * w["norm_c.weight"] + w["norm_c.bias"])
        return (h, c), h

    zeros = jnp.zeros((x.shape[1], w["U.weight"].shape[1]))
    return jax.lax.scan(step, (zeros, zeros), from_input(x) if inputs_first else x)[1]


def layer_norm_lstm(cell: nn.Module, x: Tensor, d_output: Tensor) -> dict[str, Work]:
    """Both passes, with the input's product inside the scan, and with it before the scan."""
    weights = {name: jnp.asarray(p.numpy(force=True)) for name, p in cell.named_parameters()}
    arguments = weights, jnp.asarray(x.numpy(force=True)), jnp.asarray(d_output.numpy())

    def work(inputs_first: bool) -> Work:
        @jax.jit
        def gradients(weights: dict[str, Any], x: Any, d_output: Any) -> Any:
            _, backward = jax.vjp(lambda w, x: _outputs(w, x, inputs_first), weights, x)
            return backward(d_output)

        return lambda: jax.block_until_ready(gradients(*arguments))

    return {"inside": work(False), "before": work(True)}
