"""What Triton computes in bfloat16, in fp8 and with libdevice, on a GPU and without one."""

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.cuda import libdevice as cuda_libdevice
from triton.language.extra.libdevice import rsqrt

BF16 = torch.bfloat16
SIDE = 32
DTYPES = (torch.float32, torch.half, BF16, torch.float8_e4m3fn, torch.float8_e5m2)
CONVERSIONS = [(a, b) for a in DTYPES for b in DTYPES if a != b and a.itemsize + b.itemsize > 2]


@triton.jit
def compute(a, b, out, OP: tl.constexpr):
    at = 32 * tl.arange(0, 32)[:, None] + tl.arange(0, 32)[None, :]
    x, y = tl.load(a + at), tl.load(b + at, at % 32 != 31, -1.5)
    if OP == "add":
        x = x + y
    elif OP == "product":
        x = x * y
    elif OP == "constant":
        x = x * 0.3
    elif OP == "choose":
        x = tl.where(x < y, -x, tl.abs(y))
    elif OP == "maximum":
        x = tl.maximum(x, y) - tl.max(x, 1)[:, None]
    elif OP == "sum":
        x = tl.zeros((32, 32), tl.bfloat16) + tl.sum(tl.abs(x), 1)[:, None]
    elif OP == "cumsum":
        x = tl.cumsum(tl.abs(x), 1)
    elif OP == "dot":
        x = tl.dot(x, tl.trans(y))
    elif OP == "fma":
        x = tl.fma(x, y, x)
    elif OP == "bits":
        x = (x.to(tl.int16, bitcast=True) + 1).to(tl.bfloat16, bitcast=True)
    elif OP == "integers":
        x = (x * 64).to(tl.int32).to(tl.bfloat16)
    tl.store(out + at, x)


@triton.jit
def convert(x, out):
    at = tl.arange(0, 4096)
    tl.store(out + at, tl.load(x + at).to(out.dtype.element_ty))


@triton.jit
def apply(x, out, NAME: tl.constexpr):
    at = tl.arange(0, 256)
    values = tl.load(x + at)
    if NAME == "rsqrt":
        values = rsqrt(values) + 0 * rsqrt(tl.sum(values))
    elif NAME == "pow":
        values = libdevice.pow(values, 2.5)
    elif NAME == "isnan":
        values = tl.where(libdevice.isnan(libdevice.acos(2 * values)), 1.0, 0.0)
    elif NAME == "from cuda":
        values = cuda_libdevice.tanh(values)
    elif NAME == "llrint":
        values = libdevice.llrint(10 * values).to(tl.float32)
    else:
        values = getattr(libdevice, NAME)(values)
    tl.store(out + at, values)


EXACTLY = {
    "add": lambda x, y: x + y,
    "product": lambda x, y: x * y,
    "constant": lambda x, y: x * x.new_tensor(0.3),
    "choose": lambda x, y: torch.where(x < y, -x, y.abs()),
    "bits": lambda x, y: (x.view(torch.int16) + 1).view(BF16),
    "integers": lambda x, y: (x * 64).int().to(BF16),
    "fma": lambda x, y: (x.float() * y.float() + x.float()).to(BF16),
}
NEARLY = {
    "maximum": lambda x, y: torch.maximum(x, y) - x.amax(1, keepdim=True),
    "sum": lambda x, y: x.abs().sum(1, keepdim=True).expand(SIDE, SIDE),
    "cumsum": lambda x, y: x.float().abs().cumsum(1).to(BF16),
    "dot": lambda x, y: (x.float() @ y.float().T).to(BF16),
}
FUNCTIONS = {
    **{name: getattr(torch, name) for name in ("rsqrt", "tanh", "erf", "erfinv", "log1p", "expm1")},
    **{name: getattr(torch, name) for name in ("exp2", "log10", "atan", "asinh", "lgamma", "cosh")},
    "fast_expf": torch.exp,
    "rint": torch.round,
    "normcdf": torch.special.ndtr,
    "pow": lambda x: x**2.5,
    "isnan": lambda x: (x > 0.5).float(),
    "from cuda": torch.tanh,
    "llrint": lambda x: (10 * x).round(),
}


@pytest.mark.parametrize("op", [*EXACTLY, *NEARLY])
def test_bfloat16(kernopt, op):
    x, y, out = torch.randn(3, SIDE, SIDE, device=kernopt.device).to(BF16)
    compute[(1,)](x, y, out, op)
    y[:, -1] = -1.5
    rtol = 0 if op in EXACTLY else 2**-6
    torch.testing.assert_close(out, {**EXACTLY, **NEARLY}[op](x, y), rtol=rtol, atol=rtol / 100)


@pytest.mark.parametrize(("source", "target"), CONVERSIONS, ids=str)
def test_conversions_round_to_nearest_even(kernopt, source, target):
    sizes = 2.0 ** torch.randint(-12, 7, (4096,), device=kernopt.device)
    # Few bits, so that many values lie halfway between two others.
    x = (torch.randint(-4095, 4096, (4096,), device=kernopt.device) / 1024 * sizes).to(source)
    out = torch.empty_like(x, dtype=target)
    convert[(1,)](x, out)
    assert torch.equal(out.float(), x.float().to(target).float())


def test_fp8_saturates(kernopt):
    x = torch.full((4096,), -1e6, device=kernopt.device)
    out = torch.empty_like(x, dtype=torch.float8_e4m3fn)
    convert[(1,)](x, out)
    assert out.float().unique().tolist() == [-448]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_libdevice(kernopt, name):
    x = torch.rand(256, device=kernopt.device) * 0.98 + 0.01
    out = torch.empty_like(x)
    apply[(1,)](x, out, name)
    torch.testing.assert_close(out, FUNCTIONS[name](x))


def test_libdevice_takes_no_half_precision(kernopt):
    x = torch.rand(256, device=kernopt.device).half()
    with pytest.raises(triton.TritonError):
        apply[(1,)](x, x, "erf")


@triton.jit
def double_tiles(x, y):
    at = [tl.program_id(0) * 8, 0]
    y.store(at, x.load(at) * 2)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_tensor_descriptors(kernopt, dtype):
    from triton.tools.tensor_descriptor import TensorDescriptor

    def candidate(x):
        y = torch.empty_like(x)
        double_tiles[(2,)](*(TensorDescriptor.from_tensor(one, [8, 32]) for one in (x, y)))
        return y

    def inputs():
        return torch.randn(13, 24, dtype=dtype, device=kernopt.device)

    kernopt.case(candidate, lambda x: x * 2, inputs=inputs).check()
