"""What a kernel was written in, as far as its report shows."""

from __future__ import annotations

import re
from dataclasses import replace

from pytest_kernopt.profiling.ncu.launch import Launch, SourceLine
from pytest_kernopt.profiling.source_map import Twins

_LIBRARY = re.compile(
    r"cublas|cudnn|\bnvjet_|_xmma_|\bcutlass_\d+_|\bat::|\bcub::|\bthrust::"
    r"|^(vectorized|unrolled)_elementwise_kernel"
    r"|\b(maxwell|volta|turing|ampere|hopper)_\w*(gemm|conv)|\bgemv(2[NT]|x|NSP)"
)


def is_library(launch: Launch) -> bool:
    """One of cuBLAS's, cuDNN's, torch's or CUB's, which the user calls and does not edit."""
    return bool(_LIBRARY.search(f"{launch.name} {launch.signature}"))


def is_library_product(launch: Launch) -> bool:
    """Its caller chose its precision, and it holds few warps by design."""
    return is_library(launch) and bool(
        re.search("gemm|nvjet|xmma|conv(?!ert)", launch.name + launch.signature)
    )


def backend_of(launch: Launch) -> str:
    files = " ".join({line.file for line in launch.lines})
    if re.search(r"\.py\b", files):
        return "triton"
    if re.search(r"\b(cutlass|cute)(::|/)", f"{launch.signature} {files}"):
        return "cutlass"
    # An export has no source. Triton's kernels have C names, so no list of parameters.
    is_from_python = re.match("python|pytest", launch.process) and "(" not in launch.signature
    return "triton" if is_from_python and not is_library(launch) else "cuda"


def with_own_lines(launch: Launch, twins: Twins) -> Launch:
    own = twins.own_files(launch.name, [(each.file, each.line) for each in launch.lines])

    def moved(line: SourceLine) -> SourceLine:
        if line.file in own:
            file = own[line.file]
            return replace(line, file=str(file), text=twins.text_at(file, line.line))
        file_near, _, number = (line.near or "").rpartition(":")
        return replace(line, near=f"{own[file_near]}:{number}") if file_near in own else line

    return replace(launch, lines=tuple(map(moved, launch.lines)))
