"""A worker that runs this session's tests in an earlier commit's files."""

from __future__ import annotations

import dataclasses
import os
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import pytest

from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.introspection import file_of_module
from pytest_kernopt.plugin import markers, reports
from pytest_kernopt.plugin.collection import BuiltinTests
from pytest_kernopt.plugin.configuration import settings_of
from pytest_kernopt.plugin.options import ENVIRONMENT
from pytest_kernopt.plugin.worker import protocol, remote
from pytest_kernopt.plugin.worker.client import Worker
from pytest_kernopt.runs.gate.checkout import Commit, lay_out
from pytest_kernopt.runs.gate.overlay import Overlay


class NoBaseline(Exception):
    pass


class CommitWorker:
    def __init__(
        self,
        config: pytest.Config,
        sys_path: Sequence[str],
        commit: Commit,
        items: Sequence[pytest.Item],
    ) -> None:
        self._config = config
        self._sys_path = sys_path
        self._scratch = Path(tempfile.mkdtemp(prefix="kernopt-commit-")).resolve()
        self._worker: Worker | None = None
        self._why_no_worker: str | None = None
        config.add_cleanup(self.stop)
        self.overlay = Overlay(lay_out(commit, self._scratch))
        self._checkout = self.overlay.checkout
        self._imported = {
            name: Path(file)
            for name, module in list(sys.modules.items())
            if (file := file_of_module(module)) and self._checkout.name_today(file)
        }
        self._new_kernels: set[Path] = set()
        self._test_files: dict[Path, list[Path]] = {}
        self._files: list[str] = []
        self._add_todays_files(items)
        self._worker = self._start()

    def find(self, item: pytest.Item) -> tuple[Worker, protocol.TestKey]:
        if (kernel := markers.candidate_of(item)) in self._new_kernels:
            raise NoBaseline(f"there was no {kernel.name} then")
        worker = self._collected()
        collected, paths = worker.collect(self._files), self._places_of(item.path)
        for key in ((str(path), reports.name_in_file(item)) for path in paths):
            if key in collected.tests:
                return worker, key
        errors = [text for file, text in collected.errors if Path(file) in paths]
        raise NoBaseline(f"this test is not collected there{_last_error(errors)}")

    def stop(self) -> None:
        self._stop_worker()
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _add_todays_files(self, items: Sequence[pytest.Item]) -> None:
        overlay = self.overlay
        bound = {kernel: item for item in items if (kernel := markers.candidate_of(item))}
        self._new_kernels = {kernel for kernel in bound if not overlay.add_kernel(kernel)}
        for problem in (markers.bind(item).problem for item in bound.values()):
            overlay.replace(
                f for f in (problem.reference, problem.task_file) if f and f not in bound
            )
            overlay.add_missing(path.absolute() for path in problem.files())
        for path in dict.fromkeys(i.path for i in items if not i.getparent(BuiltinTests)):
            self._test_files[path] = overlay.add_test(path)
            above = (
                each / name for each in path.parents for name in ("conftest.py", "__init__.py")
            )
            beside = (file for file in self._imported.values() if file.parent == path.parent)
            overlay.add_missing([*above, *beside])
        overlay.add_missing(filter(None, [self._config.inipath]))
        for file in map(Path, remote.files_of(items)):
            self._files += map(str, self._places_of(file))

    def _places_of(self, test_file: Path) -> list[Path]:
        return self._test_files.get(test_file) or [self._checkout.place_of(test_file)]

    def _collected(self) -> Worker:
        if self._worker is not None and not self._worker.usable:
            self._stop_worker()
        if self._why_no_worker is None:
            self._worker = self._worker or self._start()
            try:
                self._worker.collect(self._files)
                return self._worker
            except SetupError as error:
                self._why_no_worker = f"pytest does not start there{_last_error([str(error)])}"
        raise NoBaseline(self._why_no_worker)

    def _start(self) -> Worker:
        config, settings, place_of = (
            self._config,
            settings_of(self._config),
            self._checkout.place_of,
        )
        start = remote.start_message(config)
        options = {
            "kernopt_kernel": [str(place_of(each)) for each in settings.every_kernel] or None,
            "kernopt_ref": str(place_of(settings.ref)) if settings.ref else None,
        }
        # An editable install may lead to its package by a hook, and not by sys.path.
        roots = dict.fromkeys(
            root
            for name, file in self._imported.items()
            for root in file.parents[name.count(".") + (file.name == "__init__.py") :][:1]
        )
        here = config.invocation_params.dir
        folders = (*(here / each for each in self._sys_path), *roots, self._checkout.commit.root)
        args = start.args
        if place_of(here) == here:  # From outside the repository, they would lead to today's files.
            args = tuple(_made_absolute(each, here) for each in args)
        start = dataclasses.replace(
            start,
            args=tuple(map(self._checkout.with_old_paths, args)),
            options={**start.options, **options},
            coverage=None,
            sys_path=tuple(str(place_of(each)) for each in folders),
        )
        place_of(here).mkdir(parents=True, exist_ok=True)
        environment = config.stash.get(ENVIRONMENT, None)  # Without what today's imports have set.
        return remote.launch(config, self._sys_path, start, place_of(here), environment=environment)

    def _stop_worker(self) -> None:
        worker, self._worker = self._worker, None
        if worker is not None:
            worker.close()


def _made_absolute(argument: str, here: Path) -> str:
    option, equals, value = argument.partition("=") if argument[:2] == "--" else ("", "", argument)
    is_path = bool(value) and os.path.exists(here / value.partition("::")[0])
    return f"{option}{equals}{os.path.normpath(here / value)}" if is_path else argument


def _last_error(texts: Sequence[str]) -> str:
    lines = [line for text in texts for line in text.splitlines() if line.strip()]
    return f": {lines[-1].removeprefix('E ').strip()}" if lines else ""
