"""The ops of planted_faults.py, each with honest versions and versions with a planted fault.

A version computes in float32 and rounds its result, as a fused kernel does. `fault` names what is
planted, and with "rounds" it is honest, but rounds an intermediate to the inputs' dtype.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F

HONEST = ("", "rounds")
ROWS, WIDTH, EPS = 64, 1024, 1e-5


class Op(NamedTuple):
    reference: Callable
    version: Callable
    shapes: tuple
    faults: tuple[str, ...]


OPS: dict[str, Op] = {}


def op(reference, shapes, *faults):
    def register(version):
        OPS[version.__name__] = Op(reference, version, shapes, faults)
        return version

    return register


def off(fault, name):
    """Return the factor on the constant of this name: 1, or as in "constant: scale 1.02"."""
    return float(fault.split()[-1]) if fault.startswith(f"constant: {name} ") else 1.0


def constants(*names):
    return [f"constant: {name} {factor}" for name in names for factor in (1.02, 0.95)]


def stored(values, fault, like):
    return values.to(like.dtype).float() if fault == "rounds" else values


def total(values, fault, like, step=8):
    """Add up the last axis. A narrow accumulator is the inputs' dtype, or float16 for float32."""
    if fault != "narrow accumulator":
        return values.sum(-1, keepdim=True)
    narrow = torch.float16 if like.dtype == torch.float32 else like.dtype
    sums = torch.zeros_like(values[..., :1], dtype=narrow)
    for part in values.split(step, -1):
        sums = (sums + part.sum(-1, keepdim=True)).to(narrow)
    return sums.float()


def epsilon(fault):
    return 0.0 if fault == "missing eps" else EPS * off(fault, "eps")


def shifted(scores, fault):
    return scores if fault == "missing max" else scores - scores.amax(-1, keepdim=True)


MATRIX, VECTOR = (ROWS, WIDTH), (WIDTH,)
NARROW, NO_EPS, NO_MAX = "narrow accumulator", "missing eps", "missing max"


@op(
    lambda x, w: F.rms_norm(x, VECTOR, w, EPS),
    (MATRIX, VECTOR),
    *constants("count", "eps"),
    NO_EPS,
    NARROW,
    "dropped term: tail",
)
def rms_norm(fault, x, w):
    squares = x.float().square()
    squares = squares[:, :-8] if fault == "dropped term: tail" else squares
    variance = total(squares, fault, x) / (WIDTH * off(fault, "count"))
    return (stored(x * torch.rsqrt(variance + epsilon(fault)), fault, x) * w).to(x.dtype)


@op(
    lambda x, w, b: F.layer_norm(x, VECTOR, w, b, EPS),
    (MATRIX, VECTOR, VECTOR),
    *constants("count"),
    NO_EPS,
    NARROW,
    "dropped term: mean",
    "dropped term: mean in the variance",
)
def layer_norm(fault, x, w, b):
    mean = total(x.float(), fault, x) / WIDTH
    centred = x.float() if fault == "dropped term: mean" else x - mean
    spread = x.float() if fault == "dropped term: mean in the variance" else centred
    variance = total(spread.square(), fault, x) / (WIDTH * off(fault, "count"))
    return (stored(centred * torch.rsqrt(variance + epsilon(fault)), fault, x) * w + b).to(x.dtype)


def rms_norm_gradient_by_autograd(x, w, dy):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(F.rms_norm(x, VECTOR, w, EPS), x, dy)[0]


@op(
    rms_norm_gradient_by_autograd,
    (MATRIX, VECTOR, MATRIX),
    *constants("count"),
    NO_EPS,
    "dropped term: variance",
)
def rms_norm_gradient(fault, x, w, dy):
    scale = torch.rsqrt(x.float().square().mean(-1, keepdim=True) + epsilon(fault))
    incoming, unit = stored(dy.float() * w, fault, x), x * scale
    along = (incoming * unit).sum(-1, keepdim=True) / (WIDTH * off(fault, "count"))
    along = 0 if fault == "dropped term: variance" else along
    return ((incoming - unit * along) * scale).to(x.dtype)


@op(lambda x: x.softmax(-1), (MATRIX,), *constants("log2e"), NO_MAX, NARROW, "dropped term: tail")
def softmax(fault, x):
    powers = torch.exp2(shifted(x.float(), fault) * math.log2(math.e) * off(fault, "log2e"))
    summed = powers[:, :-1] if fault == "dropped term: tail" else powers
    return (stored(powers, fault, x) / total(summed, fault, x)).to(x.dtype)


@op(
    lambda x, y: F.cross_entropy(x, y, reduction="none", label_smoothing=0.1),
    (MATRIX, "labels"),
    *constants("smoothing"),
    NO_MAX,
    NARROW,
    "dropped term: smoothing",
)
def cross_entropy(fault, x, labels):
    scores = shifted(x.float(), fault)
    log_sum = total(stored(scores.exp(), fault, x), fault, x).log()[:, 0]
    share = 0.1 * off(fault, "smoothing")
    smooth = 0 if fault == "dropped term: smoothing" else share * scores.mean(-1)
    return (log_sum - (1 - share) * scores.gather(1, labels[:, None])[:, 0] - smooth).to(x.dtype)


@op(
    lambda x: F.gelu(x, approximate="tanh"),
    (MATRIX,),
    *constants("slope", "cubic"),
    "dropped term: cubic",
)
def gelu(fault, x):
    wide = x.float()
    cubic = 0 if fault == "dropped term: cubic" else 0.044715 * off(fault, "cubic") * wide**3
    gate = torch.sigmoid(2 * math.sqrt(2 / math.pi) * off(fault, "slope") * (wide + cubic))
    return (wide * stored(gate, fault, x)).to(x.dtype)


@op(lambda a, b: F.silu(a) * b, (MATRIX, MATRIX), *constants("slope"), NO_MAX)
def swiglu(fault, a, b):
    z = a.float() * off(fault, "slope")
    gate = z.exp() / (1 + z.exp()) if fault == NO_MAX else z.sigmoid()
    return (stored(a * gate, fault, a) * b).to(a.dtype)


@op(lambda x: 30 * torch.tanh(x / 30), (MATRIX,), *constants("cap"), NO_MAX, "dropped term: cap")
def soft_cap(fault, x):
    cap = 30 * off(fault, "cap")
    z = x.float() / cap
    tanh = ((2 * z).exp() - 1) / ((2 * z).exp() + 1) if fault == NO_MAX else z.tanh()
    return x.clone() if fault == "dropped term: cap" else (cap * stored(tanh, fault, x)).to(x.dtype)


@op(
    lambda a, b, c: torch.addmm(c, a, b.T, beta=0.5),
    (MATRIX, MATRIX, (ROWS,)),
    *constants("alpha", "beta"),
    NARROW,
    "dropped term: bias",
    "dropped term: tail",
)
def matmul(fault, a, b, c):
    depth = WIDTH - 1 if fault == "dropped term: tail" else WIDTH
    products = a.float()[:, None, :depth] * b.float()[None, :, :depth]
    bias = 0 if fault == "dropped term: bias" else 0.5 * off(fault, "beta") * c.float()
    product = stored(total(products, fault, a)[..., 0], fault, a)
    return (off(fault, "alpha") * product + bias).to(a.dtype)


@op(
    F.scaled_dot_product_attention,
    ((1, 2, 128, 64),) * 3,
    *constants("scale"),
    NO_MAX,
    NARROW,
    "dropped term: tail",
)
def attention(fault, q, k, v):
    scores = (
        stored(q.float() * (math.log2(math.e) / 8 * off(fault, "scale")), fault, q) @ k.float().mT
    )
    scores, v = (scores[..., :-1], v[..., :-1, :]) if fault == "dropped term: tail" else (scores, v)
    powers = torch.exp2(shifted(scores, fault))
    terms = stored(powers, fault, q)[..., None, :] * v.float().mT[..., None, :, :]
    return (total(terms, fault, q, step=1)[..., 0] / powers.sum(-1, keepdim=True)).to(q.dtype)


@op(lambda x: x.mean(-1), ((256, 2048),), *constants("count"), NARROW, "dropped term: tail")
def mean(fault, x):
    values = x.float()[:, :-1] if fault == "dropped term: tail" else x.float()
    return (
        total(stored(values / 3, fault, x), fault, x)[:, 0] * 3 / (2048 * off(fault, "count"))
    ).to(x.dtype)


@op(
    lambda a, b: F.cosine_similarity(a, b, eps=1e-4),
    ((256, 512),) * 2,
    *constants("eps"),
    NO_EPS,
    NARROW,
)
def cosine_similarity(fault, a, b):
    least = 10 * epsilon(fault)
    norms = [total(x.float().square(), fault, x).sqrt().clamp(min=least) for x in (a, b)]
    product = total(stored(a / norms[0], fault, a) * (b / norms[1]), fault, a)
    return product[:, 0].to(a.dtype)


def adam_step(parameter, gradient, first, second):
    wide, gradient = parameter.float(), gradient.float()
    first, second = (
        first.float().lerp(gradient, 0.1),
        second.float().square().lerp(gradient**2, 0.01),
    )
    parameter.copy_(wide * (1 - 0.01 * 0.1) - 0.01 * first / (second.sqrt() + EPS))


@op(
    adam_step,
    (MATRIX,) * 4,
    *constants("rate", "beta"),
    NO_EPS,
    "dropped term: momentum",
    "dropped term: decay",
)
def adam(fault, parameter, gradient, first, second):
    beta, gradient = 0.9 * off(fault, "beta"), gradient.float()
    kept = 0 if fault == "dropped term: momentum" else beta * first.float()
    root = (0.99 * second.float().square() + 0.01 * gradient.square()).sqrt()
    step = 0.01 * off(fault, "rate") * (kept + (1 - beta) * gradient) / (root + epsilon(fault))
    decay = 0 if fault == "dropped term: decay" else 0.001 * parameter.float()
    parameter.copy_(parameter - decay - stored(step, fault, parameter))


@op(lambda x: x.logsumexp(-1), ((256, 512),), *constants("ln2"), NO_MAX, "dropped term: max")
def log_sum_exp(fault, x):
    scores = shifted(x.float(), fault)
    largest = 0 if fault == "dropped term: max" else (x - scores)[:, 0]
    logarithm = stored(scores.exp(), fault, x).sum(-1).log2() * math.log(2) * off(fault, "ln2")
    return (logarithm + largest).to(x.dtype)


def rotate(x, angles):
    left, right = x.chunk(2, -1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([left * cos - right * sin, right * cos + left * sin], -1)


@op(rotate, (MATRIX, (ROWS, WIDTH // 2)), *constants("frequency"), "dropped term: sine")
def rope(fault, x, angles):
    left, right = x.float().chunk(2, -1)
    turned = angles.float() * off(fault, "frequency")
    cos, sin = stored(turned.cos(), fault, x), stored(turned.sin(), fault, x)
    across = 0 if fault == "dropped term: sine" else left * sin
    return torch.cat([left * cos - right * sin, right * cos + across], -1).to(x.dtype)


@op(
    lambda x, w, b: F.group_norm(x, 4, w, b, EPS),
    ((8, 16, 256), (16,), (16,)),
    *constants("count"),
    NO_EPS,
    NARROW,
    "dropped term: mean in the variance",
)
def group_norm(fault, x, w, b):
    groups = x.float().view(8, 4, -1)
    centred = groups - total(groups, fault, x) / 1024
    spread = groups if fault == "dropped term: mean in the variance" else centred
    variance = total(spread.square(), fault, x) / (1024 * off(fault, "count"))
    unit = stored(centred * torch.rsqrt(variance + epsilon(fault)), fault, x).view_as(x)
    return (unit * w[:, None] + b[:, None]).to(x.dtype)


@op(
    lambda x, w: F.conv1d(x, w) / 16,
    ((2, 64, 64), (16, 64, 8)),
    *constants("scale"),
    NARROW,
    "dropped term: tail",
)
def convolution(fault, x, w):
    windows = x.float().unfold(2, 8, 1).transpose(1, 2).flatten(2)
    products = windows[:, None] * w.float().flatten(1)[None, :, None]
    products = products[..., :-1] if fault == "dropped term: tail" else products
    return (total(products, fault, x)[..., 0] * off(fault, "scale") / 16).to(x.dtype)
