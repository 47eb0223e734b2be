"""KernelBench's format: ModelNew, against Model, get_inputs and get_init_inputs."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from pytest_kernopt.core.errors import CandidateError, SetupError
from pytest_kernopt.core.sources import Outline, read_outline
from pytest_kernopt.harness.spec import CaseSpec, Inputs
from pytest_kernopt.problems.format import Format, declared_tolerance, required
from pytest_kernopt.problems.shapes import Shape, without_seed

if TYPE_CHECKING:
    from pytest_kernopt.problems.request import Request


class KernelBench(Format):
    name = "kernelbench"
    order = 30
    candidate_names = ("ModelNew",)
    reference_names = ("Model", "get_inputs", "get_init_inputs")
    description = "class ModelNew"

    def dimensions(self, candidate: Path | None, reference: Outline | None) -> list[str] | None:
        """Return the constants of the problem's file, which are what a shape can change."""
        owner = reference or (read_outline(candidate) if candidate else None)
        return owner.constants() if owner else []

    def reference_constants(self, reference: Path | None, shape: Shape) -> dict[str, Any]:
        constants = without_seed(shape)
        known = read_outline(reference).constants() if reference else []
        if unknown := constants.keys() - set(known):
            raise SetupError(
                f"the shape sets {unknown.pop()}, and the problem's constants are: "
                f"{', '.join(known) or 'none'}. Correct the shape."
            )
        return constants

    def reference_function(self, runtime: Any, module: ModuleType, seed: int) -> Callable[..., Any]:
        from pytest_kernopt.problems import models

        return models.forward(models.reference_model(runtime, module, seed))

    def load(self, request: Request) -> CaseSpec:
        from pytest_kernopt.backends.torch import flags
        from pytest_kernopt.problems import models

        problem_file = request.problem.reference or request.candidate
        constants = self.reference_constants(problem_file, request.shape)
        reference = request.load_reference(constants)
        runtime, seed, device = request.runtime, request.seed, request.runtime.device.kind
        shared_flags = {**flags.pinned(), **request.reference_flags}
        with flags.set_to(shared_flags) as problem_flags:
            old = models.reference_model(runtime, reference, seed) if reference else None
        # The candidate is often an edited copy of the problem, with the same constants.
        shared = [name for name in read_outline(request.candidate).constants() if name in constants]
        candidate = request.load_candidate({name: constants[name] for name in shared})
        problem = reference or candidate
        if not hasattr(problem, "get_inputs"):
            raise SetupError(
                f"nothing makes inputs for {request.candidate.name}. "
                "Name its KernelBench problem with --ref."
            )

        with (
            runtime.stage("build"),  # Constructors call load_inline.
            flags.set_to({**shared_flags, **request.candidate_flags}) as candidate_flags,
            request.watched(),
        ):
            model_class = required(candidate, "ModelNew", CandidateError)
            new = models.construct_model(problem, model_class, seed, device)

        def make_inputs(number: int) -> Inputs:
            return Inputs(tuple(models.get_inputs(problem, seed + number, device)))

        return CaseSpec(
            candidate=models.forward(new),
            reference=models.forward(old) if old else None,
            make_inputs=make_inputs,
            tolerance=declared_tolerance(reference),
            call_seed=seed,
            candidate_model=new.model,
            reference_model=old.model if old else None,
            problem_flags=problem_flags,
            candidate_flags=candidate_flags,
            is_for_gpu=not constants,
            notes=models.equalise(old, new) if old else (),
        )
