"""A small case of our own, which pays a process's first-time costs before its session comes.

Those are loading torch's GPU code for the checks, starting CUPTI, and starting Triton's compiler.
"""

import importlib
from typing import NoReturn

import torch

from pytest_kernopt.core.records import CaseRecord
from pytest_kernopt.core.settings import CheckSwitches, Sampling, Tolerance, VariationPlan
from pytest_kernopt.harness.case import Case, Conditions
from pytest_kernopt.harness.checks import built_in_checks
from pytest_kernopt.harness.runtime import Runtime
from pytest_kernopt.harness.spec import CaseSpec, Inputs
from pytest_kernopt.harness.timing.timers import choose_gpu_timer

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# It is large enough that the comparisons run on the GPU.
_SHAPE = (64, 512)


def warm_up(runtime: Runtime, is_under_tool: bool) -> None:
    """Check a sound candidate. A tool's worker makes no checks, and only starts Triton."""
    checks = built_in_checks()
    if runtime.device.why_not_on_gpu:
        return
    # The import is slow and needs no device, so no timer should wait for it.
    name = "pytest_kernopt.backends.triton.first_compile"
    first_compile = importlib.import_module(name) if runtime.device.triton_version else None
    with runtime.access.lock.shared():
        if first_compile is not None:
            first_compile.run()
        if is_under_tool:
            return
        # This starts CUPTI, as `streams` would, but with no need to hold the GPU alone.
        choose_gpu_timer(runtime.helpers, "auto")
        # `state` would load nothing more, and `streams` and `poison` would want the GPU alone.
        switches = CheckSwitches().switched(off=("state", "streams", "poison"))
        conditions = Conditions(
            runtime,
            Tolerance(),
            checks,
            switches,
            Sampling(),
            None,
            _skip,
            False,
            False,
            VariationPlan(),
            "forward",
        )
        for dtype in _DTYPES:
            Case("the warm-up", CaseRecord(), lambda: _spec(dtype), conditions).check()  # noqa: B023
        torch.cuda.empty_cache()
        runtime.helpers.flush()  # This makes its buffer.
        torch.cuda.synchronize()


def _spec(dtype: torch.dtype) -> CaseSpec:
    def reference(x: torch.Tensor) -> torch.Tensor:
        wide = x.float()
        return (wide * wide.square().mean(-1, keepdim=True).add(1e-6).rsqrt()).to(x.dtype)

    def candidate(x: torch.Tensor) -> torch.Tensor:
        wide = x.float()
        return (wide / ((wide * wide).sum(-1, keepdim=True) / x.shape[-1] + 1e-6).sqrt()).to(
            x.dtype
        )

    def make_inputs(number: int) -> Inputs:
        generator = torch.Generator("cuda").manual_seed(number)
        return Inputs((torch.randn(_SHAPE, dtype=dtype, device="cuda", generator=generator),))

    return CaseSpec(candidate, reference, make_inputs, Tolerance())


def _skip(reason: str) -> NoReturn:
    raise AssertionError(reason)
