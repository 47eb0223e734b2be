"""Checks and times the knowledge base's measured examples against what each replaces.

It needs a Hopper GPU, nvcc and CUTLASS. Builds are kept in build/knowledge.
"""

import ctypes
import functools
import importlib.util
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import readings
import torch
import triton
import triton.language as tl

from pytest_kernopt.backends.nvcc import toolchain
from pytest_kernopt.core.cache import digest
from pytest_kernopt.profiling.advice.entries import all_entries

HERE = Path(__file__).parent
BUILDS = HERE.parent / "build/knowledge"
IMPORTS = "import torch\nimport triton\nimport triton.language as tl\n"
TILES = {"TILE_M": 128, "TILE_N": 256, "DEPTH": 64, "WARPS": 8, "STAGES": 3}
# Each has the example's kernel, and the one that it replaces.
CUDA = {
    "cuda/single_pass": ("softmax", "softmax_in_three_passes"),
    "cuda/clusters": ("unit_rows", "unit_rows_in_two_passes"),
    "cuda/tma": ("reverse_rows", "reverse_rows_by_threads"),
    "cuda/scan": ("running_sums", "running_sums_in_shared_memory"),
}
# Each has the version that it replaces, and the product's sizes.
CUTLASS = {
    "cutlass/wgmma": ("mma_sync", (4096, 4096, 4096)),
    "cutlass/warp_specialisation": ("cutlass/wgmma", (4096, 4096, 4096)),
    "cutlass/clusters": ("default", (4096, 4096, 4096)),
    "cutlass/fp8": ("default", (4096, 4096, 4096)),
    "cutlass/stream_k": ("default", (768, 768, 32768)),
}


def code_of(name):
    return re.search(r"```\w+\n(.*?)```", all_entries()[name].text, re.DOTALL)[1]


def load(path, **settings):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    vars(module).update(settings)
    return module


def example(name):
    (path := BUILDS / f"{name}.py").write_text(IMPORTS + code_of(f"triton/{name}"))
    return load(path)


def rung(file, **settings):
    kernel = load(HERE / "ladders" / file, **settings).custom_kernel
    return lambda *data: kernel(data)


def build(name):
    """Return the library of the CUDA examples, or of a version of the product."""
    file = {"cuda": "rows.cu", "mma_sync": "gemm_mma_sync.cu"}.get(name, "gemm.cu")
    entries = CUDA if name == "cuda" else [name] if name in CUTLASS else []
    source = (HERE / "knowledge" / file).read_text()
    source = source.replace("// VERSION", "\n".join(map(code_of, entries)))
    if not (library := BUILDS / f"{digest(source)}.so").exists():
        library.with_suffix(".cu").write_text(source)
        flags = "-shared -Xcompiler=-fPIC,-fno-gnu-unique -std=c++17 -O3 -DNDEBUG"
        flags += " --expt-relaxed-constexpr -gencode=arch=compute_90a,code=sm_90a"
        includes = [f"-I{folder}" for folder in toolchain.find_cutlass()]
        command = [toolchain.find_nvcc(None).path, *flags.split(), *includes]
        subprocess.run([*command, library.with_suffix(".cu"), "-o", library], check=True)
    return library


def call(function, *arguments):
    is_tensor = torch.is_tensor
    assert not function(*(ctypes.c_void_p(x.data_ptr()) if is_tensor(x) else x for x in arguments))


def randn(*shapes, dtype=torch.float16):
    return tuple(torch.randn(shape, device="cuda", dtype=dtype) for shape in shapes)


def operands(M, N, K):
    """Return a, b and b's transpose in float16, then a and that transpose in fp8."""
    a, b = (x.to(torch.float8_e4m3fn) for x in randn((M, K), (N, K)))
    return a.half(), b.half().T.contiguous(), b.half(), a, b


@pytest.fixture
def compare(kernopt):
    def check_and_time(name, new, old, inputs, atol):
        case = kernopt.case(new, old, inputs=inputs, atol=atol, rtol=0.01)
        case.check(off="all")
        result = case.benchmark()
        readings.note(name=name, time_us=result.median_us, speedup=result.speedup)

    return check_and_time


@pytest.fixture
def sms():
    return torch.cuda.get_device_properties(0).multi_processor_count


@pytest.mark.parametrize("name", CUDA)
def test_cuda(compare, name):
    def run(kernel, x):
        call(getattr(library, f"run_{kernel}"), x, y := torch.empty_like(x), x.numel())
        return y

    library, atol = ctypes.CDLL(build("cuda")), 1e-3 if name == "cuda/scan" else 1e-9
    new, old = (functools.partial(run, kernel) for kernel in CUDA[name])
    compare(name, new, old, lambda: randn(1 << 26, dtype=torch.float32), atol)


@pytest.mark.parametrize("name", CUTLASS)
def test_cutlass(compare, name):
    def version(name):
        function = ctypes.CDLL(build(name)).run

        def run(a, _, b, a8, b8):
            c, given = a.new_empty(len(a), len(b)), (a8, b8) if "fp8" in name else (a, b)
            call(function, *given, c, workspace, *sizes)
            return c

        return run

    (old, sizes), workspace = CUTLASS[name], torch.empty(1 << 26, device="cuda")
    compare(name, version(name), version(old), lambda: operands(*sizes), atol=2)


@pytest.mark.parametrize(
    "name", ["tensor_descriptors", "persistent_matmul", "warp_specialisation", "stream_k", "fp8"]
)
def test_triton_products(compare, sms, name):
    matmul, descriptors = example(name).matmul, example("tensor_descriptors").matmul
    new, old, sizes = {
        "tensor_descriptors": (lambda x: matmul(*x[:2]), rung("matmul/tiles.py", **TILES), None),
        "persistent_matmul": (lambda x: matmul(*x[:2], sms), descriptors, (8192, 8192, 512)),
        "warp_specialisation": (lambda x: matmul(x[0], x[2], sms), descriptors, None),
        "stream_k": (
            lambda x: matmul(*x[:2], sms),
            rung("matmul/tiles.py", **TILES | {"TILE_N": 128, "STAGES": 4}),
            (768, 768, 32768),
        ),
        "fp8": (lambda x: matmul(*x[3:]), descriptors, None),
    }[name]
    inputs = functools.partial(operands, *sizes or (4096, 4096, 4096))
    compare(f"triton/{name}", lambda *x: new(x), lambda *x: old(*x[:2]), inputs, atol=2)


def test_layer_norm(compare):
    new, old = example("single_pass").layer_norm, rung("norm/three_passes.py", BLOCK=2048)
    compare("triton/single_pass", new, old, lambda: randn((8192, 8192), 8192, 8192), atol=0.01)


def test_layer_norm_backward(compare, sms):
    def inputs():
        dy, x, weight = randn((16384, 4096), (16384, 4096), 4096)
        return dy, x, weight, *torch.native_layer_norm(x, [4096], weight, weight, 1e-5)[1:]

    def old(dy, x, weight, means, scales):
        backward = torch.ops.aten.native_layer_norm_backward
        return backward(dy, x, [4096], means, scales, weight, weight, [True] * 3)

    new = functools.partial(example("norm_backward").layer_norm_backward, sms=sms)
    compare("triton/norm_backward", new, old, inputs, atol=0.02)


@triton.jit
def softmax_in_three_passes(x, y, COLUMNS: tl.constexpr):
    at, largest, total = tl.program_id(0) * COLUMNS + tl.arange(0, 4096), -3.0e38, 0.0
    for start in range(0, COLUMNS, 4096):
        largest = tl.maximum(largest, tl.max(tl.load(x + start + at)))
    for start in range(0, COLUMNS, 4096):
        total += tl.sum(tl.exp(tl.load(x + start + at) - largest))
    for start in range(0, COLUMNS, 4096):
        tl.store(y + start + at, tl.exp(tl.load(x + start + at) - largest) / total)


def test_online_softmax(compare):
    def old(x):
        softmax_in_three_passes[(len(x),)](x, y := torch.empty_like(x), x.shape[1], num_warps=8)
        return y

    inputs = functools.partial(randn, (2048, 65536), dtype=torch.float32)
    compare("triton/online_softmax", example("online_softmax").softmax, old, inputs, atol=1e-9)


def test_attention(compare):
    def old(q, k, v):
        return torch.baddbmm(mask, q, k.mT, alpha=128**-0.5).softmax(-1) @ v

    mask = torch.full((2048, 2048), -torch.inf, device="cuda").half().triu(1)
    new, inputs = example("flash_attention").causal_attention, [(32, 2048, 128)] * 3
    compare("triton/flash_attention", new, old, lambda: randn(*inputs), atol=0.01)


@triton.jit
def step_by_step(gates, x, y, length):
    at, states = (tl.program_id(0) * 32 + tl.arange(0, 32)) * length, tl.zeros((32,), tl.float32)
    for step in range(length):
        states = tl.load(gates + at + step) * states + tl.load(x + at + step)
        tl.store(y + at + step, states)


def test_scan(compare):
    def old(gates, x):
        step_by_step[(len(x) // 32,)](gates, x, y := torch.empty_like(x), x.shape[1], num_warps=1)
        return y

    def inputs():
        return torch.rand(8192, 4096, device="cuda"), torch.randn(8192, 4096, device="cuda")

    compare("triton/scan", example("scan").recurrence, old, inputs, atol=1e-4)


if __name__ == "__main__":
    BUILDS.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor() as pool:
        list(pool.map(build, ["cuda", "mma_sync", "default", *CUTLASS]))
    options = (*readings.KERNOPT, "--benchmark-max-time=0.2", *sys.argv[1:])
    for reading in readings.collect(__file__, *options):
        print("{name}: {time_us:,.1f} us, {speedup:.2f}x".format(**reading))
