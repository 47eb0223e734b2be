"""A commit as the gate's baseline: its files in a folder of their own, ready for today's tests.

The repository is only read. "Then" is the time of the commit, and "today" is the working tree.
"""

import filecmp
import functools
import os
import re
import shutil
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.introspection import is_users
from pytest_kernopt.core.records import Record
from pytest_kernopt.runs.gate import extensions

PREFIX = "git:"
_TIMEOUT_S = 600
_SUBMODULE_MODE = "160000"
_INSTALLED = re.compile(r"/(?:site|dist)-packages/(?!torch/|triton/|pytest_kernopt/)(.+)")


class Commit(Record, frozen=True):
    """A commit of the user's repository. `name` is what messages call it."""

    # This is the repository's top folder, by the path that pytest has for it.
    root: Path
    id: str
    name: str


@dataclass(frozen=True)
class Checkout:
    """A commit's files, laid out in `folder`, and the way from today's paths to theirs."""

    commit: Commit
    folder: Path
    # This maps a file's name today to its name then. Both start from the top folder.
    renamed: dict[str, str]
    python_files: tuple[str, ...]
    # These are the sources of native code, and the files that build it, that differ today.
    changed_native: tuple[str, ...]

    def holds(self, file: str) -> bool:
        """Return whether the file lies in the checkout."""
        return file.startswith(f"{self.folder}/")

    def name_today(self, file: str) -> str | None:
        """Return a file's path from the top folder, if it is one of today's own files."""
        if not self.holds(file) and is_users(file):
            for root in self._roots:
                if file.startswith(root):
                    return file[len(root) :]
        return None

    def then(self, today: Path) -> Path | None:
        """Return the same file or folder as of the commit, if it was there."""
        name = self.name_today(f"{today}/")
        if name is None:
            return None
        name = name.rstrip("/")
        paths = (self.folder / name, self.folder / self.renamed.get(name, name))
        return next(filter(Path.exists, paths), None)

    def place_of(self, today: Path) -> Path:
        """Return where a path would lie in the checkout. One outside the repository stays as is."""
        name = self.name_today(f"{os.path.normpath(today)}/")
        return today if name is None else self.folder / name

    def with_old_paths(self, argument: str) -> str:
        """Return a command-line argument with its repository paths pointing into the checkout."""

        def redirect(found: re.Match[str]) -> str:
            place = self.place_of(Path(found[0]))
            return str(place) if os.path.exists(place) else found[0]

        return re.sub(
            rf"{re.escape(str(self.commit.root))}(/[^\s:,]*)?(?![^\s:,])", redirect, argument
        )

    def installed_copy(self, file: str) -> str | None:
        """If pip installed this file as a copy of one in the repository, return its name."""
        found = _INSTALLED.search(file)
        if found and any(f"/{name}".endswith(f"/{found[1]}") for name in self.python_files):
            return found[1]
        return None

    @functools.cached_property
    def _roots(self) -> tuple[str, str]:
        return os.path.join(self.commit.root, ""), os.path.join(self.commit.root.resolve(), "")


def find_commit(inside: Path, ref: str, known_id: str | None = None) -> Commit:
    """Return the commit that `ref` names in the repository around `inside`.

    `known_id` is what another host found `ref` to be.
    """
    if not ref:
        raise SetupError("--kernopt-baseline=git: names no commit. Write it as git:origin/main.")
    root = Path(os.path.normpath(inside / _git(inside, "rev-parse", "--show-cdup").strip()))
    if not (root / ".git").exists():  # A link leads into the repository.
        root = Path(_git(inside, "rev-parse", "--show-toplevel").removesuffix("\n"))
    try:
        wanted = f"{known_id or ref}^{{commit}}"
        commit_id = _git(root, "rev-parse", "--verify", "--end-of-options", wanted).strip()
    except SetupError:
        raise SetupError(
            f"git knows no commit {known_id or ref!r} in {root}. Check the name, and fetch it: "
            "actions/checkout brings one commit unless it is given `fetch-depth: 0`."
        ) from None
    name = commit_id[:10] if commit_id.startswith(ref) else f"{ref} ({commit_id[:10]})"
    return Commit(root, commit_id, name)


def lay_out(commit: Commit, scratch: Path) -> Checkout:
    """Write a commit's files under `scratch`.

    It goes through an index of its own, as `git archive` leaves out what is marked export-ignore.
    """
    root, folder, index = commit.root, scratch / "files", scratch / "index"
    folder.mkdir()
    _git(root, "-c", "core.splitIndex=false", "read-tree", commit.id, index=index)
    _git(root, "checkout-index", "--all", f"--prefix={folder}/", index=index)
    python_files = []
    for entry in _git_list(root, "ls-files", "--stage", index=index):
        facts, name = entry.split("\t", 1)
        mode, pinned, _ = facts.split()
        if name.endswith(".py"):
            python_files.append(name)
        if mode == _SUBMODULE_MODE and _is_checked_out_at(root / name, pinned):
            (folder / name).rmdir()
            (folder / name).symlink_to(root / name)
    # What an install generates, such as _version.py, is in no commit.
    ignored = ("--others", "--ignored", "--exclude-standard", "--directory")
    for name in _git_list(root, "ls-files", *ignored):
        is_in_package = (folder / name).with_name("__init__.py").exists()
        if name.endswith(".py") and is_in_package and not (folder / name).exists():
            shutil.copyfile(root / name, folder / name)
    moves = _git_list(
        root, "diff-index", "--find-renames", "--diff-filter=R", "--name-status", commit.id, "--"
    )
    renamed = dict(zip(moves[2::3], moves[1::3], strict=True))
    changed = _git_list(root, "diff", "--name-only", "--no-renames", commit.id, "--")
    native = filter(extensions.NATIVE_FILE.search, changed)
    return Checkout(commit, folder, renamed, tuple(python_files), tuple(native))


def _is_checked_out_at(submodule: Path, commit_id: str) -> bool:
    return (
        (submodule / ".git").exists()
        and _git(submodule, "rev-parse", "HEAD").strip() == commit_id
        and not _git(submodule, "status", "--porcelain", "--untracked-files=no")
    )


def _git_list(folder: Path, command: str, *arguments: str, index: Path | None = None) -> list[str]:
    return _git(folder, command, "-z", *arguments, index=index).split("\0")[:-1]


def _git(folder: Path, *arguments: str, index: Path | None = None) -> str:
    environment = {**os.environ, "GIT_OPTIONAL_LOCKS": "0", "GIT_LFS_SKIP_SMUDGE": "1"}
    if index is not None:
        environment["GIT_INDEX_FILE"] = str(index)
    try:
        done = subprocess.run(
            ["git", "-C", str(folder), *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=environment,
            timeout=_TIMEOUT_S,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SetupError(f"--kernopt-baseline=git: needs git, which did not run: {error}") from None
    if done.returncode != 0:
        said = done.stderr.decode(errors="replace").strip()
        raise SetupError(
            f"--kernopt-baseline=git: needs a repository that git can read at {folder}. "
            f"Mend that, or name a saved baseline. git says: {said}"
        )
    return os.fsdecode(done.stdout)


class FilesUsed(NamedTuple):
    """The files that one call of a candidate depended on."""

    functions: frozenset[str]
    triton_kernels: frozenset[str]
    # These are the user's modules, whose constants it may have read.
    imported: frozenset[str]
    # Its process has loaded these shared libraries.
    libraries: frozenset[str]


class Overlay:
    """Adds to a checkout what today's session needs, and remembers which files are today's."""

    def __init__(self, checkout: Checkout) -> None:
        self.checkout = checkout
        self._from_today: set[str] = set()

    def add_missing(self, files: Iterable[Path]) -> None:
        """Copy those of today's files that the checkout lacks."""
        for file in filter(Path.is_file, files):
            if not (place := self.checkout.place_of(file)).exists():
                self._copy(file, place)

    def replace(self, files: Iterable[Path]) -> None:
        """Copy today's files over the commit's."""
        for file in files:
            if (place := self.checkout.place_of(file)) != file:
                self._copy(file, place)

    def add_kernel(self, file: Path) -> bool:
        """Put the commit's version of a kernel under today's name, and return whether it had one.

        A new kernel is copied from today, only so that its tests can be collected.
        """
        place, then = self.checkout.place_of(file), self.checkout.then(file)
        if then is None or str(then) in self._from_today:
            self.add_missing([file])
            return False
        if then != place:
            place.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(then, place)
        return True

    def add_test(self, file: Path) -> list[Path]:
        """Return the files to look for a test file's tests in.

        The commit's version comes first, if it had one. Today's follows, for the tests that are
        new.
        """
        place, then = self.checkout.place_of(file), self.checkout.then(file)
        if then is None:
            self.add_missing([file])
            return [place]
        if filecmp.cmp(file, then, shallow=False):
            return [then]
        todays = place.with_stem(f"{place.stem}_kernopt_today")
        self._copy(file, todays)
        return [then, todays]

    def why_no_baseline(self, then: FilesUsed, is_kernel_file: bool) -> str | None:
        """Return why a call in the checkout did not run the commit's code, or None if it did.

        If both sides ran the same code, their tie would let any regression pass.
        """
        checkout, files = self.checkout, sorted(then.functions | then.triton_kernels)
        for file in files:
            if copied := checkout.installed_copy(file):
                return (
                    f"it runs the installed copy of {copied}, which no commit changes. "
                    "Install the project with `pip install -e`"
                )
        for file in (*files, *sorted(then.imported)):
            if name := checkout.name_today(file):
                return f"it imports today's {name} even there. Put that on pytest's `pythonpath`"
        if checkout.changed_native:
            built = extensions.built_from(checkout.commit.root, then.libraries)
            if library := next(built, None):
                return (
                    f"it loads {os.path.basename(library)}, which is not rebuilt for the commit, "
                    f"and {checkout.changed_native[0]} has changed. Use a saved baseline"
                )
        is_old = (checkout.holds(file) and file not in self._from_today for file in files)
        if then.triton_kernels & self._from_today or not (is_kernel_file or any(is_old)):
            return "it runs no function that the repository had then"
        return None

    def _copy(self, file: Path, place: Path) -> None:
        place.parent.mkdir(parents=True, exist_ok=True)
        if place.parent.resolve().is_relative_to(self.checkout.folder):  # No link leads out of it.
            place.unlink(missing_ok=True)
            shutil.copyfile(file, place)
            self._from_today.add(str(place))
