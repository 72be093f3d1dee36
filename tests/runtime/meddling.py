"""Seeded random operators on parameters and gradients between calls: views, reads, writes and loss terms.

The same seed draws the same operators for a plain model and for a sharded one. No operator jumps with
the values, since those differ by rounding.
"""

import torch
import torch.nn.functional as F
from training import full


def plain_like(draw, tensor, shape=None):
    generator = torch.Generator().manual_seed(draw.randrange(2**31))
    shape = tensor.shape if shape is None else shape
    return torch.randn(shape, generator=generator, device="cpu").to(tensor.device)


def view_of(draw, tensor):
    for _ in range(draw.choice([0, 0, 1, 1, 2, 3])):
        if tensor.dim() == 0:
            tensor = tensor[None]
            continue
        dim = draw.randrange(tensor.dim())
        size = tensor.shape[dim]
        start = draw.randrange(size)
        views = [
            lambda t: t.select(dim, start),  # noqa: B023
            lambda t: t.narrow(dim, start, draw.randint(1, size - start)),  # noqa: B023
            lambda t: t[::2],
            lambda t: t.transpose(0, dim),  # noqa: B023
            lambda t: t.unsqueeze(dim),  # noqa: B023
            lambda t: t.squeeze(),
            lambda t: t.view(-1) if t.is_contiguous() else t,
            lambda t: t.view(len(t), -1) if t.is_contiguous() else t,
            lambda t: draw.choice(t.chunk(2, dim)),  # noqa: B023
            lambda t: draw.choice(t.unbind(dim)),  # noqa: B023
            lambda t: t.diagonal() if t.dim() > 1 else t,
            lambda t: t.detach() if not torch.is_grad_enabled() else t,
        ]
        tensor = draw.choice(views)(tensor)
    return tensor


def computed(draw, t):
    """A differentiable function of `t`, and perhaps of plain tensors."""
    return draw.choice(
        [
            lambda: t.sum(),
            lambda: t.mean(),
            lambda: (t + 3).norm(draw.choice([1, 2, 3])),
            lambda: t.square().sum(-1),
            lambda: t.mean(0, keepdim=True),
            lambda: t - t.mean(),
            lambda: t.tanh() * plain_like(draw, t),
            lambda: t * plain_like(draw, t, ()),
            lambda: t + plain_like(draw, t, t.shape[-1:]),
            lambda: t.reshape(1, -1) @ t.reshape(-1, 1),
            lambda: plain_like(draw, t, (2, t.numel())) @ t.flatten(),
            lambda: torch.cat([t.flatten(), t.flatten().flip(0)]).cumsum(0),
            lambda: t.softmax(0),
            lambda: t.clone().mul_(plain_like(draw, t)),
            lambda: t.expand(2, *t.shape) * 2,
            lambda: t.flatten()[torch.tensor([0, t.numel() - 1], device=t.device)],
            lambda: F.mse_loss(t, plain_like(draw, t)),
            lambda: t.sin().contiguous() + t.new_ones(t.shape) + torch.ones_like(t),
        ]
    )()


def read(draw, t):
    value = draw.choice(
        [
            lambda: computed(draw, t),
            lambda: computed(draw, view_of(draw, computed(draw, t))),
            lambda: t.max(),
            lambda: t.amin(),
            lambda: t.norm(float("inf")),
            lambda: (t > 1e9).any() | ~t.isfinite().all(),
            lambda: (t > -1e9).sum(),
            lambda: t.var(correction=0),
            lambda: t.flatten().sort().values,
            lambda: torch.stack(torch._foreach_norm([t, t * 2])),
            lambda: torch._foreach_add([t, t], [t, plain_like(draw, t)])[draw.randrange(2)],
        ]
    )()
    return torch.tensor(value.item() if value.dim() == 0 else value.tolist(), device="cpu")


def write(draw, t, twin):
    """`twin` has the same shape and other memory."""
    mask, first = plain_like(draw, t) > 0, torch.tensor([0], device=t.device)
    draw.choice(
        [
            lambda: t.zero_(),
            lambda: t.fill_(0.3),
            lambda: t.mul_(mask),
            lambda: t.mul_(plain_like(draw, t, ()).tanh()),
            lambda: t.copy_(plain_like(draw, t)),
            lambda: t.copy_(twin),
            lambda: t.lerp_(twin, 0.3),
            lambda: t.sub_(t.mean()),
            lambda: t.div_(t.norm() + 1),
            lambda: t.clamp_(-0.2, 0.2),
            lambda: t.masked_fill_(mask, 0.1),
            lambda: t.__setitem__(mask, 0.2),
            lambda: t.index_fill_(0, first, 0.4),
            lambda: t.copy_(t.flip(0) if t.dim() else t * 2),
            lambda: t.cumsum_(0).tanh_(),
            lambda: torch.add(twin, plain_like(draw, t), alpha=0.1, out=t),
            lambda: torch._foreach_mul_([t, twin], 0.9),
            lambda: torch._foreach_add_([t], [plain_like(draw, t)], alpha=0.1),
            lambda: torch._foreach_addcmul_([t], [twin], [twin], torch.tensor([0.1]) if t.is_cpu else [0.1]),
            lambda: t.tril_() if t.dim() > 1 else t.neg_(),
        ]
    )()


@torch.no_grad()
def meddle(draw, params, count):
    """Returns the values that it read."""
    seen = []
    for _ in range(count):
        param = draw.choice(params)
        pair = [
            draw.choice([param, param.data]),
            torch.ones_like(param) if param.grad is None else param.grad,
        ]
        draw.shuffle(pair)
        state, action = draw.getstate(), draw.random()
        if action < 0.1:
            pair[0].data = draw.choice([pair[1] * 0.5, plain_like(draw, param)])
        elif action < 0.15 and param.grad is not None:
            param.grad = param.grad * plain_like(draw, param)
        else:
            views = []
            for tensor in pair:
                draw.setstate(state)
                draw.random()
                views.append(view_of(draw, tensor))
            if action < 0.6:
                write(draw, *views)
            else:
                seen.append(read(draw, views[0]))
    return seen


def loss_term(draw, params, own):
    """`own` is a number that differs between ranks."""
    param = draw.choice(params)
    tensor = param.full_tensor() if draw.random() < 0.2 and hasattr(param, "full_tensor") else param
    value = computed(draw, view_of(draw, tensor))
    return draw.choice([lambda: (value * own).tanh().sum(), lambda: value.tanh().sum() * own, value.mean])()


def snapshot(params):
    return [(full(param), full(param.grad)) for param in params]
