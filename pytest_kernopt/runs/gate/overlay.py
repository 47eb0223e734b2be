"""What today's session needs in a commit's files, and whether a call then ran the commit's code."""

from __future__ import annotations

import filecmp
import shutil
from collections.abc import Iterable
from pathlib import Path

from pytest_kernopt.plugin.worker.meeting import Warm
from pytest_kernopt.runs.gate.checkout import Checkout


class Overlay:
    def __init__(self, checkout: Checkout) -> None:
        self.checkout = checkout
        self._from_today: set[str] = set()

    def add_missing(self, files: Iterable[Path]) -> None:
        for file in filter(Path.is_file, files):
            if not self.checkout.place_of(file).exists():
                self._copy(file, self.checkout.place_of(file))

    def replace(self, files: Iterable[Path]) -> None:
        for file in files:
            if (place := self.checkout.place_of(file)) != file:
                self._copy(file, place)

    def add_kernel(self, file: Path) -> bool:
        """Under today's name. False if it is new, and only stands there to be collected."""
        place, then = self.checkout.place_of(file), self.checkout.then(file)
        if then is None or str(then) in self._from_today:
            self.add_missing([file])
            return False
        if then != place:
            place.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(then, place)
        return True

    def add_test(self, file: Path) -> list[Path]:
        """The file as it was, if it was; then today's, for the tests that are new in it."""
        place, then = self.checkout.place_of(file), self.checkout.then(file)
        if then is None:
            self.add_missing([file])
            return [place]
        if filecmp.cmp(file, then, shallow=False):
            return [then]
        self._copy(file, todays := place.with_stem(f"{place.stem}_kernopt_today"))
        return [then, todays]

    def why_no_baseline(self, then: Warm, is_kernel_file: bool) -> str | None:
        """If both sides ran one code, their tie would pass any regression."""
        checkout, files = self.checkout, sorted(then.functions_in | then.kernels_in)
        for file in files:
            if copied := checkout.installed_copy(file):
                return (
                    f"it runs the installed copy of {copied}, which no commit changes. "
                    "Install the project with `pip install -e`"
                )
        for file in (*files, *sorted(then.imported)):
            if name := checkout.name_today(file):
                return f"it imports today's {name} even there. Put that on pytest's `pythonpath`"
        is_old = (checkout.holds(file) and file not in self._from_today for file in files)
        if then.kernels_in & self._from_today or not (is_kernel_file or any(is_old)):
            return "it runs no function that the repository had then"
        return None

    def _copy(self, file: Path, place: Path) -> None:
        place.parent.mkdir(parents=True, exist_ok=True)
        if place.parent.resolve().is_relative_to(self.checkout.folder):  # Not through a link.
            place.unlink(missing_ok=True)
            shutil.copyfile(file, place)
            self._from_today.add(str(place))
