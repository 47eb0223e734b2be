"""The format with setup(**dims, seed) and run_kernel(**inputs), against reference(**inputs)."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_kernopt.backends.device import seed_torch
from pytest_kernopt.core.errors import CandidateError, SetupError
from pytest_kernopt.core.sources import Outline, read_outline
from pytest_kernopt.harness.spec import CaseSpec, Inputs
from pytest_kernopt.problems import format

if TYPE_CHECKING:
    from pytest_kernopt.problems.request import Request


class RunKernel(format.Format):
    name = "run_kernel"
    order = 20
    candidate_names = ("setup", "run_kernel")
    reference_names = ("reference",)
    description = "setup(**dims) with run_kernel(**inputs)"

    def dimensions(self, candidate: Path | None, reference: Outline | None) -> list[str] | None:
        return read_outline(candidate).parameters("setup") if candidate else None

    def load(self, request: Request) -> CaseSpec:
        reference, candidate = request.load_reference(), request.load_candidate()
        setup = format.required(candidate, "setup", CandidateError)
        arguments = format.shape_arguments("setup", setup, {**request.shape, "seed": request.seed})
        where = f"setup in {request.candidate.name}"

        def make_inputs(number: int) -> Inputs:
            seed_torch(request.seed + number)
            try:
                prepared = setup(**format.with_seed_moved(arguments, number))
                return _inputs(where, prepared, needs_outputs=reference is not None)
            except KeyError as error:
                dimensions = read_outline(request.candidate).parameters("setup") or []
                if missing := [key for key in error.args if key in dimensions]:
                    raise SetupError(
                        f"{where} needs {missing[0]}. {format.HOW_TO_GIVE_DIMENSIONS}"
                    ) from None
                raise

        return CaseSpec(
            candidate=format.required(candidate, "run_kernel", CandidateError),
            reference=format.reference_function(reference, request.shape),
            make_inputs=make_inputs,
            tolerance=format.declared_tolerance(reference),
            baselines=format.baselines_by_keyword(reference, request.shape),
            dont_care=format.dont_care_function(reference, request.shape),
        )


def _inputs(where: str, prepared: Any, needs_outputs: bool) -> Inputs:
    """Return what `setup` returned as the inputs of a call. Raise SetupError if it is malformed."""
    import torch

    fields = prepared if isinstance(prepared, Mapping) else {}
    inputs, outputs = fields.get("inputs"), fields.get("outputs")
    if not isinstance(inputs, Mapping) or not isinstance(outputs, (list, tuple)):
        raise SetupError(f'{where} must return {{"inputs": {{name: value}}, "outputs": [names]}}.')
    for name in outputs:
        if not isinstance(name, str) or not isinstance(inputs.get(name), torch.Tensor):
            raise SetupError(
                f"{where} lists the output {name!r:.60}, which is not the name of a tensor among "
                f"its inputs ({', '.join(map(str, inputs))})."
            )
    if needs_outputs and not outputs:
        raise SetupError(f"{where} lists no outputs, so nothing would be checked. List them.")
    return Inputs(kwargs=dict(inputs), outputs=tuple(outputs))
