"""Nothing is lost: to a kill, a full disk, other writers, damage, or a later release."""

import errno
import itertools
import multiprocessing
import os
import resource
import signal
import sys

import pytest
from simulated import MEMORY, add

from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.runs.history.layout import StoredRun
from pytest_kernopt.runs.history.memory import Memory

# Forked, since a hundred fresh interpreters would take a minute.
FORK = multiprocessing.get_context("fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded.*:DeprecationWarning")


def in_a_child(work):
    (child := FORK.Process(target=work)).start()
    child.join(60)
    return child.exitcode


def read_whole(folder):
    """The number of iterations, if all of their files and the memory are sound."""
    run = StoredRun.read(folder / "run")
    for each in run.iterations:
        assert run.evaluation(each).source_hash == run.sources(each).hash == each.source_hash
        assert "## Times" in (run.folder / each.folder / "iteration_summary.md").read_text()
        assert (
            "## Strategy tags"
            in (run.folder / each.folder / "optimization_proposal.md").read_text()
        )
    assert "## Blocked strategies" in (run.folder / "final_summary.md").read_text()
    assert list(Memory(folder / MEMORY).entries())
    return len(run.iterations)


def started(folder):
    folder.mkdir()
    add(folder, 100, run_dir=folder / "run")
    return lambda: add(folder, 50, run_dir=folder / "run", tags="second")


def finishes_afterwards(folder, add_second):
    assert add_second().run.manifest.best_iteration == 1
    assert read_whole(folder) == 2
    assert [entry.times_tried for _, entry in Memory(folder / MEMORY).entries()] == [1, 1]


@pytest.mark.slow
def test_a_kill_at_every_step_of_recording(tmp_path):
    def killed_at(step, work):
        steps = itertools.count()

        def watch(frame, event, function):
            is_write = event == "c_call" and function.__name__ in (
                "write",
                "fsync",
                "replace",
                "mkdir",
            )
            if is_write and not isinstance(function.__self__, (str, bytes)) and next(steps) == step:
                os.kill(os.getpid(), signal.SIGKILL)

        return lambda: (sys.setprofile(watch), work())

    counts = []
    for step in itertools.count():
        add_second = started(folder := tmp_path / str(step))
        if (status := in_a_child(killed_at(step, add_second))) == 0:
            break
        assert status == -signal.SIGKILL
        counts.append(read_whole(folder))
        finishes_afterwards(folder, add_second)
    assert len(counts) > 20
    assert (counts == sorted(counts), set(counts)) == (True, {1, 2})


@pytest.mark.parametrize("room", [0, 100, 1500, 3000, 60000])
@pytest.mark.slow
def test_a_disk_that_fills_up(tmp_path, room):
    add_second = started(folder := tmp_path / "a")

    def with_little_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
        try:
            add_second()
        except OSError as error:
            os._exit(error.errno)

    assert in_a_child(with_little_room) == (errno.EFBIG if room < 60000 else 0)
    assert read_whole(folder) == (1 if room < 60000 else 2)
    assert not list(folder.glob("**/*.partial"))
    finishes_afterwards(folder, add_second)


@pytest.mark.slow
def test_eight_processes_that_record_at_once(tmp_path):
    def record(writer):
        (folder := tmp_path / str(writer)).mkdir()
        for time_us in range(10 * writer, 10 * writer + 4):
            shared = {"run_dir": tmp_path / "run"} if writer % 2 else {}
            add(folder, time_us, tags=str(time_us), memory=tmp_path / MEMORY, **shared)

    writers = [FORK.Process(target=record, args=(writer,)) for writer in range(1, 9)]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join(60)
    assert [writer.exitcode for writer in writers] == [0] * 8
    assert read_whole(tmp_path) == 16
    assert len(list(Memory(tmp_path / MEMORY).entries())) == 32


@pytest.mark.parametrize(
    "name", [MEMORY, "run/run_manifest.json", "run/iter_v0/benchmark_result.json"]
)
@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"format_version": 1, "scop', "is damaged"),
        ('{"format_version": 1, "scopes": [3]}', "is damaged"),
        ('{"format_version": 2}', "from a later pytest-kernopt"),
        ('{"version": 1, "scopes": {}}', "kernopt memory import"),
    ],
)
def test_a_file_that_cannot_be_read_is_reported_and_kept(tmp_path, name, content, message):
    add_second = started(folder := tmp_path / "a")
    (folder / name).write_text(content)
    with pytest.raises(SetupError, match=message):
        add_second()
    assert (folder / name).read_text() == content
    assert not (folder / "run/iter_v1").exists()
