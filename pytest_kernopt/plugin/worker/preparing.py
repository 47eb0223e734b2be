"""What a worker does ahead of its session, and how it tells that it has become stale."""

import importlib
import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from pytest_kernopt.backends.nvidia import driver
from pytest_kernopt.core import servers
from pytest_kernopt.core.introspection import file_of_module

if TYPE_CHECKING:
    from pytest_kernopt.plugin.worker.protocol import Resume

# Triton is not among them, since it must know first whether there is a GPU.
_LIBRARIES = (
    "torch",
    "pytest_benchmark.plugin",
    "pytest_kernopt.plugin.worker.execution",
    "pytest_kernopt.problems.models",
    "pytest_kernopt.harness.warm_up",
)


def keep_threads_from_spinning() -> None:
    """Let OpenMP's idle threads sleep. Call it before torch is imported.

    The checks do small sums on the host. After each, a thread on every core would spin, and starve
    the other workers. With no GPU this stays as it is, since it would change the times.
    """
    if driver.is_installed() and os.environ.get("CUDA_VISIBLE_DEVICES") != "":
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


def import_libraries() -> None:
    """Import what every worker needs, with no use of the device."""
    for name in _LIBRARIES:
        importlib.import_module(name)


def resume(request: "Resume", began_ns: int) -> str | None:
    """Take on a session's folder, path and environment. Return why this worker is stale, if so."""
    os.chdir(request.cwd)
    if why := _changed_file(began_ns) or _hidden_module(request.sys_path, began_ns):
        return why
    sys.path[:] = request.sys_path
    sys.path_importer_cache.clear()
    for name in list(filter(servers.is_passing, os.environ)):
        del os.environ[name]
    os.environ.update(request.environment)
    for name in ("torch", "numpy.random"):  # A fork repeats its parent's numbers.
        if name in sys.modules:
            sys.modules[name].seed()
    return None


def _changed_file(began_ns: int) -> str | None:
    """Name an imported file, or a folder of packages, that has changed since the server began."""
    files = {name: file_of_module(module) or "" for name, module in list(sys.modules.items())}
    # An extension that stands in no package was built as we ran, as Triton's launchers are.
    loaded = (file for name, file in files.items() if "." in name or file.endswith(".py"))
    installed = (place for place in sys.path if place.endswith(("site-packages", "dist-packages")))
    for path in filter(os.path.isabs, (*filter(os.path.isdir, installed), *loaded)):
        try:
            # An installer may keep a file's mtime, but cannot keep this.
            if os.stat(path).st_ctime_ns >= began_ns:
                return f"{path} has changed"
        except FileNotFoundError:
            return f"{path} is gone"
        except NotADirectoryError:  # It lies in an archive.
            continue
    return None


def _hidden_module(sys_path: Sequence[str], began_ns: int) -> str | None:
    """Name an imported module that the session's path would find elsewhere, or not at all."""
    ours, theirs = ({os.path.abspath(place) for place in one} for one in (sys.path, sys_path))
    changed = {one for one in theirs if os.path.isdir(one) and os.stat(one).st_ctime_ns >= began_ns}
    for place in theirs - ours | changed:
        for name in _modules_in(place) & sys.modules.keys():
            file = file_of_module(sys.modules[name])
            # The controller has imported the standard library from its usual place too.
            if file and name not in sys.stdlib_module_names and not file.startswith(f"{place}/"):
                return f"{place} has a {name} of its own"
    for place in ours - theirs:
        for name in _modules_in(place) & sys.modules.keys():
            if (file_of_module(sys.modules[name]) or "").startswith(f"{place}/{name}"):
                return f"its {name} is from {place}"
    return None


def _modules_in(place: str) -> set[str]:
    entries: Iterable[Path] = Path(place).iterdir() if os.path.isdir(place) else ()
    return {
        one.stem for one in entries if one.suffix == ".py" or os.path.exists(one / "__init__.py")
    }
