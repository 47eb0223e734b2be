"""A case that has been judged, and now runs again under a tool."""

from __future__ import annotations

import abc
from collections.abc import Callable
from typing import Any

from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.records import CaseRecord
from pytest_kernopt.harness.case import Case, Conditions
from pytest_kernopt.harness.result import Result
from pytest_kernopt.harness.spec import Inputs, Subject
from pytest_kernopt.harness.tensors.cloning import clone

__tracebackhide__ = True


class Rerun(Case, abc.ABC):
    """Shows the tool the candidate once, at the step that the case got to, as `earlier` records."""

    def __init__(
        self,
        title: str,
        earlier: CaseRecord,
        load: Callable[[], Subject],
        conditions: Conditions,
        label: str,
    ) -> None:
        super().__init__(title, earlier, load, conditions)
        self._earlier = earlier
        self._label: str | None = label

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        self._prepare()
        if not self._earlier.checked and self._earlier.timing is None:
            self._show(lambda: clone(Inputs(args, kwargs)))
        return super().__call__(*args, **kwargs)

    def check(self, **terms: Any) -> None:
        if self._earlier.timing is None:
            self._show(self._fresh_inputs)

    def benchmark(self) -> Result:
        """The earlier result. The tool owns CUPTI now, and would distort a time."""
        self._show(self._fresh_inputs)
        return Result(self._earlier, self._conditions.skip)

    @abc.abstractmethod
    def _run(self, fresh_inputs: Callable[[], Inputs], label: str) -> None: ...

    def _fresh_inputs(self) -> Inputs:
        with self._referee.running("making the inputs"):
            return self._referee.first.arguments.copy().inputs

    def _prepare(self) -> None:
        if self._earlier.source_hash not in (None, self._subject.source_hash):
            raise SetupError(f"{self._title} was edited after it was checked. Run again.")
        self._runtime.autotune_pin.to(self._earlier.autotune_choices)
        self._caller.switch(self._conditions.checks.switched(off=self._earlier.checks_off))

    def _show(self, fresh_inputs: Callable[[], Inputs]) -> None:
        if self._label is not None:
            label, self._label = self._label, None
            self._prepare()
            with self._reporting(), self._caller.running():
                self._run(fresh_inputs, label)
