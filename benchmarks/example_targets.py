"""The examples against their targets: python benchmarks/example_targets.py (needs a GPU)

One session times each example, which must pass the default checks, and what it is set against.
With cold caches it takes minutes.
"""

import concurrent.futures
import statistics
import sys
from pathlib import Path

import pytest
import torch
from readings import KERNOPT, collect, note

from pytest_kernopt.core.text import align, format_us

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
pytestmark = pytest.mark.shapes("benchmarks")


def version(path: str) -> pytest.MarkDecorator:
    return pytest.mark.kernel(EXAMPLES / path)


def note_time(name: str, shape: dict, microseconds: float, **more: float) -> None:
    sizes = " x ".join(str(size) for key, size in shape.items() if key != "seed")
    note(name=name, shape=sizes, us=microseconds, gpu=torch.cuda.get_device_name(), **more)


def unchecked_us(kernopt, name: str, function, *arguments: torch.Tensor) -> float:
    case = kernopt.case(function, inputs=lambda: arguments, name=name)
    case.check(off="all")
    return case.benchmark().median_us


def cudnn(image: torch.Tensor, weight: torch.Tensor, benchmark: bool = False) -> torch.Tensor:
    with torch.backends.cudnn.flags(enabled=True, benchmark=benchmark, allow_tf32=False):
        return torch.nn.functional.conv2d(image, weight)


@version("conv2d/conv.py")
def test_conv(kernel, kernopt, shape):
    size, kernelsize, channels = shape["size"], shape["kernelsize"], shape["channels"]
    image = torch.randn(shape["batch"], channels, size, size, device="cuda")
    weight = torch.randn(channels, channels, kernelsize, kernelsize, device="cuda")
    result = kernel.benchmark()
    exact = cudnn(image.double(), weight.double())

    def error(output: torch.Tensor) -> float:
        return (output - exact).abs().max().item()

    ours, default = kernel((image, weight, exact.float().zero_())), cudnn(image, weight)
    misses = (~torch.isclose(exact.float(), default, rtol=1e-3, atol=1e-3)).sum().item()
    note_time("conv.py", shape, result.median_us, error=error(ours))
    default_us = unchecked_us(kernopt, "default", cudnn, image, weight)
    note_time("cuDNN", shape, default_us, error=error(default), misses=misses)
    # torch keeps one cuDNN plan for each shape and thread, whichever way it was chosen.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:

        def tuned(image: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
            return thread.submit(cudnn, image, weight, benchmark=True).result()

        tuned_us = unchecked_us(kernopt, "tuned", tuned, image, weight)
        note_time("cuDNN tuned", shape, tuned_us, error=error(tuned(image, weight)))


@version("conv2d/conv_torch_fft.py")
def test_conv_torch_fft(kernel, shape):
    note_time("conv_torch_fft.py", shape, kernel.benchmark().median_us)


@version("sum/sum.py")
def test_sum(kernel, kernopt, shape):
    # Mixed signs, so that another order of adding would give other bits.
    values, total = torch.randn(shape["size"], device="cuda"), torch.zeros((), device="cuda")
    distinct = len({kernel((values, total)).item() for _ in range(100)})
    note_time("sum.py", shape, kernel.benchmark().median_us, distinct=distinct)
    note_time("torch.sum", shape, unchecked_us(kernopt, "torch", torch.sum, values))


@version("sum/sum_two_pass.py")
def test_sum_two_pass(kernel, shape):
    note_time("sum_two_pass.py", shape, kernel.benchmark().median_us)


@version("sum/sum_atomic.py")
def test_sum_atomic(kernel, shape):
    note_time("sum_atomic.py", shape, kernel.benchmark().median_us)


@version("softmax/softmax.cu")
def test_softmax(kernel, kernopt, shape):
    result, x = kernel.benchmark(), torch.randn(shape["rows"], shape["cols"], device="cuda")
    note_time("softmax.cu", shape, result.median_us)
    note_time("torch.softmax", shape, unchecked_us(kernopt, "torch", lambda x: x.softmax(1), x))
    note_time("copy", shape, unchecked_us(kernopt, "copy", torch.Tensor.copy_, x.clone(), x))


@version("softmax/softmax_three_pass.cu")
def test_softmax_three_pass(kernel, shape):
    note_time("softmax_three_pass.cu", shape, kernel.benchmark().median_us)


def targets(by_name: dict[str, dict[str, dict]]) -> dict[str, tuple[float, float]]:
    """Each one's figure, and the least that it may be."""

    def over(other_version: str, ours: str, key: str = "us") -> list[float]:
        return [
            by_name[other_version][shape][key] / each[key] for shape, each in by_name[ours].items()
        ]

    torch_sum, three_pass = over("torch.sum", "sum.py"), over("softmax_three_pass.cu", "softmax.cu")
    earlier_sums = over("sum_two_pass.py", "sum.py") + over("sum_atomic.py", "sum.py")
    errors = over("cuDNN", "conv.py", "error") + over("cuDNN tuned", "conv.py", "error")
    distinct = max(each["distinct"] for each in by_name["sum.py"].values())
    return {
        "conv.py over cuDNN, last shape": (over("cuDNN", "conv.py")[-1], 60),
        "conv.py over tuned cuDNN, worst shape": (min(over("cuDNN tuned", "conv.py")), 1),
        "conv.py over torch's FFT, worst shape": (min(over("conv_torch_fft.py", "conv.py")), 1),
        "either cuDNN's error over conv.py's, worst shape": (min(errors), 1),
        "sum.py over torch.sum, first size": (torch_sum[0], 2),
        "sum.py over torch.sum, last size": (torch_sum[-1], 1.15),
        "sum.py over the earlier versions, worst size": (min(earlier_sums), 1),
        "sum.py, 1 over the distinct results of 100 calls": (1 / distinct, 1),
        "softmax.cu over three passes, geometric mean": (
            statistics.geometric_mean(three_pass),
            1.45,
        ),
        "softmax.cu over torch, last shape": (over("torch.softmax", "softmax.cu")[-1], 2.04),
        "softmax.cu over a copy, first shape": (over("copy", "softmax.cu")[0], 1 / 1.1),
    }


def main() -> bool:
    if not torch.cuda.is_available():
        sys.exit("this needs a GPU")
    by_name: dict[str, dict[str, dict]] = {}
    for reading in collect(__file__, *KERNOPT):
        by_name.setdefault(reading["name"], {})[reading["shape"]] = reading
    rows = [[reading["gpu"], "shape", "time", "error", "where float64 misses 1e-3"]]
    for name, shapes in by_name.items():
        for shape, each in shapes.items():
            error = f"{each['error']:.1e}" if "error" in each else ""
            rows.append([name, shape, format_us(each["us"]), error, str(each.get("misses", ""))])
    print(*align(rows), sep="\n")
    figures = targets(by_name)
    for target, (figure, least) in figures.items():
        print(f"{target}: {figure:.3f}, {'meets' if figure >= least else 'MISSES'} {least:.3g}")
    return all(figure >= least for figure, least in figures.values())


if __name__ == "__main__":
    sys.exit(0 if main() else "a target is missed")
