"""The format that `kernopt capture` writes: a candidate with the original's name."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_kernopt.backends.device import seed_torch
from pytest_kernopt.core.errors import CandidateError, SetupError, problem_at_fault
from pytest_kernopt.core.sources import read_outline
from pytest_kernopt.core.text import first_names
from pytest_kernopt.harness.spec import CaseSpec, Inputs
from pytest_kernopt.problems import format
from pytest_kernopt.problems.captured.calls import (
    CapturedCall,
    Sample,
    is_captured,
    read_capture,
)

if TYPE_CHECKING:
    from pytest_kernopt.problems.captured.tensors import TensorMaker
    from pytest_kernopt.problems.request import Request


class Captured(format.ProblemsOwnFormat):
    name = "captured"
    order = 60
    reference_names = ("original",)
    description = "a captured function or module"

    def is_format_of(self, reference: Path) -> bool:
        return is_captured(reference)

    def check_candidate(self, path: Path, reference: Path) -> None:
        name = read_capture(reference).name
        outline = read_outline(path) if path.suffix == ".py" else None
        if outline is None or not (outline.defines(name) or outline.is_open):
            raise SetupError(
                f"{path} {format.FITS_NONE}. A candidate for {reference.parent} is a Python file "
                f"that defines {name}, as the original is called."
            )

    def dimensions_of(self, reference: Path) -> list[str]:
        return ["call"]

    def load(self, request: Request) -> CaseSpec:
        import torch

        from pytest_kernopt.problems.captured.values import Decoder

        assert request.problem.reference is not None
        capture, module = read_capture(request.problem.reference), request.load_reference()
        assert module is not None
        call = next((one for one in capture.calls if one.label == request.shape.get("call")), None)
        if call is None:
            labels = first_names([one.label for one in capture.calls])
            raise SetupError(f"{request.shape} is no captured call. Its `call` is one of {labels}.")
        original = format.required(module, "original")
        candidate = format.required(request.load_candidate(), capture.name, CandidateError)
        constant: list[str] = []

        def instance(kind: Any) -> Any:
            seed_torch(request.seed)
            maker = _maker(request, call, call.samples[0], draws=False)
            with problem_at_fault("making the captured module"):
                made = Decoder(maker, request.device).instance(kind, call.module)
            constant[:] = maker.constant
            if call.autocast:
                made.forward = _with_autocast(made.forward, call, request)
            return made

        def make_inputs(number: int) -> Inputs:
            seed_torch(request.seed + number)
            # Real values may be the same in every call, so the second seed's are always drawn.
            is_real = number % 2 == 0 and number // 2 < len(call.samples)
            sample = call.samples[number // 2 % len(call.samples)]
            decode = Decoder(_maker(request, call, sample, not is_real), request.device).decode
            kwargs = {name: decode(value) for name, value in sample.kwargs.items()}
            return Inputs(tuple(map(decode, sample.args)), kwargs)

        def as_called(function: Any) -> Any:
            if call.module is not None:
                function = function.__call__
            elif call.autocast:
                function = _with_autocast(function, call, request)
            return function if call.is_grad_enabled else torch.no_grad()(function)

        if call.module is not None:
            if not isinstance(candidate, type) or not issubclass(candidate, torch.nn.Module):
                raise CandidateError(
                    f"{capture.name} must be a torch.nn.Module, as the original is."
                )
            candidate, original = instance(candidate), instance(original)
        note = f"{first_names(constant)} held one value and got noise, so that ignoring it shows"
        return CaseSpec(
            candidate=as_called(candidate),
            reference=as_called(original),
            make_inputs=make_inputs,
            tolerance=format.declared_tolerance(module),
            runs_without_grad=not call.is_grad_enabled,
            candidate_model=None if call.module is None else candidate,
            reference_model=None if call.module is None else original,
            facts={"weight": float(call.count)},
            notes=(note,) if constant else (),
        )


def _maker(request: Request, call: CapturedCall, sample: Sample, draws: bool) -> TensorMaker:
    from pytest_kernopt.problems.captured.tensors import TensorMaker

    assert request.problem.reference is not None
    folder, devices = request.problem.reference.parent, (call.device, request.device)
    return TensorMaker(folder, sample.file, devices, draws, call.is_grad_enabled)


def _with_autocast(
    function: Callable[..., Any], call: CapturedCall, request: Request
) -> Callable[..., Any]:
    import torch

    autocast = torch.autocast(request.device.type, getattr(torch, str(call.autocast)))
    wrapped: Callable[..., Any] = autocast(function)
    return wrapped
