"""Running pytest in a new process that has torch imported already, which is most of a session."""

import functools
import multiprocessing
import os
import sys
import time

import pytest


@functools.cache
def _context():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["pytest", "torch"])
    return context


def _session(arguments, environment, outputs):
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:0] = [os.getcwd(), *filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))]
    for number, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), number)
    sys.exit(pytest.main(arguments))


def run_pytest(pytester, arguments, timeout):
    """Like pytester.runpytest_subprocess."""
    outputs = [pytester.path / name for name in ("stdout", "stderr")]
    words = [f"--basetemp={pytester.path / 'runpytest'}", *map(str, arguments)]
    process = _context().Process(target=_session, args=(words, dict(os.environ), outputs))
    began = time.monotonic()
    process.start()
    try:
        process.join(timeout)
        assert not process.is_alive(), f"pytest still ran after {timeout} s"
    finally:
        process.kill()
    out, err = (path.read_text("utf-8", "replace").splitlines() for path in outputs)
    print(*out, *err, sep="\n")
    return pytest.RunResult(process.exitcode, out, err, time.monotonic() - began)
