import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from handgrad.private_apis import torch_autograd as private


def test_each_backward_pass_has_its_own_number():
    x, seen = torch.ones(2, requires_grad=True), []
    y = 2 * x
    for tensor in (x, y):
        tensor.register_hook(lambda _: seen.append(private.current_backward_pass()))
    y.sum().backward(retain_graph=True)
    y.sum().backward()
    assert seen[0] == seen[1] != seen[2] == seen[3]
    assert private.NO_BACKWARD_PASS not in seen
    assert private.current_backward_pass() == private.NO_BACKWARD_PASS


def test_transforms_are_noticed():
    seen = []

    def function(x):
        seen.append(private.is_transforming())
        return x.sum()

    x = torch.ones(2)
    function(x)
    torch.func.grad(function)(x)
    make_fx(function)(x)
    with forward_ad.dual_level():
        function(x)
    assert seen == [False, True, True, True]


def test_batched_gradients_are_noticed():
    x, seen = torch.ones(2, requires_grad=True), []
    y = 2 * x
    y.register_hook(lambda gradient: seen.append(private.are_batched([None, gradient])))

    def gradient_for(dy):
        return torch.autograd.grad(y, x, dy, retain_graph=True)

    gradient_for(torch.ones(2))
    torch.vmap(gradient_for)(torch.eye(2))
    torch.autograd.grad(y, x, torch.eye(2), is_grads_batched=True)
    assert seen == [False, True, True]


def test_views_are_noticed():
    x = torch.ones(2, 3)
    assert private.is_view(x.T)
    assert not private.is_view(x)


def test_memory_that_autograd_has_saved_is_in_use():
    buffer = torch.ones(4)
    storage = buffer.untyped_storage()
    loss = (torch.ones(4, requires_grad=True) * buffer).sum()
    del buffer
    assert not private.is_unused(storage)
    del loss
    assert private.is_unused(storage)


def test_an_autograd_function_is_told_from_no_grad():
    seen = []

    class Looking(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            seen.append(private.is_inside_function())
            return -x

    Looking.apply(torch.ones(1))
    with torch.no_grad():
        seen.append(private.is_inside_function())
    assert seen == [True, False]
