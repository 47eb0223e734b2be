"""The device's lock, between real processes."""

import contextlib
import os
import subprocess
import sys
import threading

import pytest

from pytest_kernopt.backends import lock
from pytest_kernopt.backends.lock import lock_of
from pytest_kernopt.core.errors import SetupError

pytestmark = pytest.mark.slow


@pytest.fixture
def other(tmp_path, monkeypatch):
    """Starts a process that runs some code, and lives until its input is closed."""
    monkeypatch.setenv(lock.FOLDER_VARIABLE, str(tmp_path))
    with contextlib.ExitStack() as processes:

        def start(code):
            start = "import os, sys; from pytest_kernopt.backends.lock import *; gpu = lock_of('a')"
            script = (
                f"{start}\ndef say(what='ready'): print(what, flush=True)\n{code}\nsys.stdin.read()"
            )
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            return processes.enter_context(
                subprocess.Popen([sys.executable, "-c", script], **pipes)
            )

        yield start


def said(process):
    return process.stdout.readline().strip()


def has_to_wait(holding, monkeypatch):
    monkeypatch.setattr(lock, "MAX_WAIT_S", 0)
    try:
        with holding():
            return False
    except SetupError as error:
        return "`lslocks` shows who holds" in str(error)


def test_sharers_go_together_and_a_timer_alone(other, monkeypatch):
    sharer = other("with gpu.shared(): say(); sys.stdin.read()")
    assert said(sharer)
    assert not has_to_wait(lock_of("a").shared, monkeypatch)
    assert has_to_wait(lock_of("a").alone, monkeypatch)
    assert not has_to_wait(lock_of("b").alone, monkeypatch)
    sharer.communicate()
    assert said(other("with gpu.alone(): say(); sys.stdin.read()"))
    assert has_to_wait(lock_of("a").shared, monkeypatch)


def test_it_dies_with_its_owner_though_a_forked_child_lives_on(other, monkeypatch):
    owner = other("with gpu.alone(): os.fork() and say(); sys.stdin.read()")
    assert said(owner)
    assert has_to_wait(lock_of("a").alone, monkeypatch)
    owner.kill()
    owner.wait()
    assert not has_to_wait(lock_of("a").alone, monkeypatch)


def test_new_sharers_queue_behind_a_waiting_timer(other, monkeypatch):
    sharer = other("with gpu.shared(): say(); sys.stdin.read()")
    assert said(sharer)
    waiting = "gpu.waiting = lambda: contextlib.nullcontext(say('waiting'))"
    timer = other(f"{waiting}\nwith gpu.alone(): say('alone')")
    assert said(timer) == "waiting"
    assert has_to_wait(lock_of("a").shared, monkeypatch)
    sharer.communicate()
    assert said(timer) == "alone"


def test_a_sharer_sees_a_waiting_timer_and_may_become_one_until_its_block_ends(other):
    gpu = lock_of("a")
    with gpu.shared():
        assert not gpu.is_wanted(after_s=0)
        waiting = "gpu.waiting = lambda: contextlib.nullcontext(say('waiting'))"
        timer = other(f"{waiting}\nwith gpu.alone(): say('alone'); time.sleep(0.05)")
        assert said(timer) == "waiting"
        assert (gpu.is_wanted(after_s=0), gpu.is_wanted(after_s=1000)) == (True, False)
        gpu.keep_alone()
        assert (said(timer), gpu.is_shared, gpu.waited_s > 0.04) == ("alone", False, True)
    assert said(other("with gpu.alone(): say()")) == "ready"


def test_all_timers_that_wait_go_first_and_the_sharers_then_enter_together(other, tmp_path):
    log, waits = str(tmp_path / "log"), "gpu.waiting = lambda: contextlib.nullcontext(say())"
    note = f"print({{!r}}, end='', file=open({log!r}, 'a'), flush=True)"
    timer = f"{waits}\nwith gpu.alone(): {note.format('T')}; time.sleep(0.02)"
    sharer = f"{waits}\nwith gpu.shared(): {note.format('s')}; say(); sys.stdin.read()"
    with lock_of("a").alone():
        waiting = [other(code) for code in (sharer, timer, sharer, timer, sharer, timer)]
        assert all(map(said, waiting))
    assert all(map(said, waiting[::2]))
    assert (tmp_path / "log").read_text() == "TTTsss"


def test_sharers_that_all_want_to_be_alone_take_turns(other, tmp_path):
    code = f"""
for _ in range(25):
    with gpu.shared(), gpu.alone():
        os.mkdir(taken := {str(tmp_path / "taken")!r}); time.sleep(0.001); os.rmdir(taken)
say()"""
    assert [said(each) for each in [other(code) for _ in range(4)]] == ["ready"] * 4


def test_a_build_gives_the_device_up_and_a_child_does_not_wait_for_its_parent(other):
    gpu = lock_of("a")
    with gpu.alone():
        with gpu.released():
            assert said(other("with gpu.alone(): say()"))
        with gpu.covering_children():
            assert said(other("with gpu.alone(): say()"))


def test_workers_spread_evenly_and_a_freed_place_is_taken_again(other):
    def start():
        process = other("say(claim_least_used(['a', 'b', 'c']))")
        return process, said(process)

    workers = [start() for _ in range(5)]
    assert [place for _, place in workers] == list("01201")
    workers[1][0].communicate()
    assert start()[1] == "1"


def test_an_unusable_folder_is_named(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv(lock.FOLDER_VARIABLE, str(tmp_path / "file"))
    with pytest.raises(SetupError, match="Set KERNOPT_LOCK_DIR"):
        lock_of("a")


@pytest.mark.parametrize("isolation", [(), ("--kernopt-no-isolation",)], ids=len)
def test_a_session_waits_for_another_says_so_and_is_not_called_hung(project, isolation):
    project.write(
        "test_waits.py",
        """
        import contextlib, io, os, pytest, torch

        @pytest.fixture
        def case(kernopt):
            case = kernopt.case(torch.neg, torch.neg, inputs=lambda: torch.rand(3))
            case.check(off="all")
            return case

        def test_shares(case): assert not os.path.exists("released")

        @pytest.mark.timeout(2.5)
        def test_waits(case):
            with contextlib.redirect_stdout(io.StringIO()) as redirected:
                assert case.benchmark().timed and os.path.exists("released")
                print("after the wait")
            assert redirected.getvalue() == "after the wait\\n"
        """,
    )
    command, shown = (
        [sys.executable, "-m", "pytest", "-q", "--kernopt-repeat=5", "--kernopt-warmup=0"],
        b"",
    )
    with lock_of(None).shared():
        session = subprocess.Popen([*command, *isolation], stdout=subprocess.PIPE)
        giving_up = threading.Timer(120, session.kill)
        giving_up.start()
        while b"waiting for another session" not in shown and session.poll() is None:
            shown += os.read(session.stdout.fileno(), 1000)
        giving_up.cancel()
        project.write("released", "")
    shown += session.communicate()[0]
    assert (b"2 passed" in shown, shown.count(b"waiting for another")) == (True, 1)
