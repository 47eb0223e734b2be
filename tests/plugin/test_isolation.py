"""The worker process: crashes, hangs, and living beside other plugins."""

import os
import signal
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from processes import is_alive, wait_until

pytestmark = pytest.mark.cold


def test_each_fault_fails_exactly_its_own_test(project):
    project.write(
        "test_faults.py",
        """
        import ctypes, os, time
        import pytest

        pytestmark = pytest.mark.usefixtures("kernopt")

        def test_good_1(): print("from a good test")

        def test_segfault():
            print("from Python")
            ctypes.CDLL(None).printf(b"from C")
            ctypes.string_at(0)

        def test_good_2(): assert True

        def test_exit():
            os._exit(0)

        def test_hang():
            ctypes.PyDLL(None).sleep(3); time.sleep(30)

        @pytest.fixture
        def aborts_afterwards():
            yield
            os.abort()

        def test_teardown(aborts_afterwards): assert True

        @pytest.mark.xfail(reason="known")
        def test_known_crash(): os.abort()

        def test_good_3(): assert True
        """,
    )
    result = project.run("--kernopt-timeout=2", "--junitxml=out.xml")
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    result.assert_outcomes(passed=4, failed=3, errors=1, xfailed=1)
    result.stdout.fnmatch_lines(
        [
            "*ERROR at teardown of test_teardown*",
            "crashed: * killed by SIGABRT*",
            "*_ test_segfault _*",
            "crashed: the worker process was killed by SIGSEGV (Segmentation fault)",
            '  File "*test_faults.py", line *, in test_segfault',
            "    ctypes.string_at(0)",
            "pytest --kernopt-timeout=2 test_faults.py::test_segfault",
            "*Captured stdout call*",
            "from Python",
            "from C",
            "*_ test_exit _*",
            "crashed: the worker process exited with status 0 before the test was over",
            "    os._exit(0)",
            "*_ test_hang _*",
            "hung: still running after 2 s*",
            "*in test_hang",
        ]
    )
    result.stdout.no_fnmatch_line("*pluggy/*")
    assert result.stdout.str().count("from a good test") == 1
    suite = ElementTree.parse(project.path / "out.xml").find("testsuite")
    assert (suite.get("failures"), suite.get("errors")) == ("3", "1")


def test_a_hangup_from_outside_is_no_verdict_on_the_kernel(project):
    hangs_up = "import signal\ndef custom_kernel(data): signal.raise_signal(signal.SIGHUP)"
    project.doubling().write("double.py", hangs_up)
    result = project.run("--kernel=double.py", "-x")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stdout.fnmatch_lines(["*killed by SIGHUP*"])


def test_building_has_its_own_deadline(project):
    project.doubling().write(
        "double.py", "import time\ntime.sleep(3)\ndef custom_kernel(data): return data * 2"
    )
    one_test = ("--kernel=double.py", "-k", "test_check")
    project.run(*one_test, "--kernopt-timeout=2").assert_outcomes(passed=1)
    result = project.run(*one_test, "--kernopt-build-timeout=1")
    result.stdout.fnmatch_lines(["hung: still building after 1 s*", "    time.sleep(3)"])
    assert project.manifest()["iterations"][-1]["strategy"]["reason"] == "hung"


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_session_leaves_no_process_and_no_iteration(project, how):
    project.doubling().write(
        "double.py",
        """
        import ctypes, os, pathlib, subprocess
        def custom_kernel(data):
            child = subprocess.Popen(["sleep", "200"])
            pathlib.Path("partial").write_text(f"{os.getpid()} {child.pid}")
            os.rename("partial", "pids")
            ctypes.PyDLL(None).sleep(200)
        """,
    )
    temp = project.pytester.mkdir("temp")
    with subprocess.Popen(
        [sys.executable, "-m", "pytest", "--kernel=double.py"],
        env={**os.environ, "TMPDIR": str(temp)},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as session:
        assert wait_until((project.path / "pids").exists)
        session.send_signal(how)
        assert session.wait(60) == (pytest.ExitCode.INTERRUPTED if how == signal.SIGINT else -how)
    pids = (project.path / "pids").read_text().split()
    assert wait_until(lambda: not any(map(is_alive, pids)))
    assert wait_until(lambda: not list(temp.glob("kernopt-worker-*")))
    assert not project.runs()


def test_local_and_worker_tests_mix_across_modules(project):
    project.write(
        "conftest.py",
        """
        import os, pytest

        @pytest.fixture(scope="module")
        def resource(request):
            def log(event):
                with open("events", "a") as file:
                    print(event, request.module.__name__, os.getpid(), file=file)
            log("up")
            yield
            log("down")
        """,
    )
    module = """
        import sys
        def test_local(resource): assert "torch" not in sys.modules
        def test_worker(resource, kernopt): assert "torch" in sys.modules
        def test_worker_again(resource, kernopt): assert kernopt.device.type == "cpu"
    """
    project.write("test_a.py", module)
    project.write("test_b.py", module)
    project.run().assert_outcomes(passed=6)
    events = [line.split() for line in (project.path / "events").read_text().splitlines()]
    assert sorted(each[1:] for each in events if each[0] == "up") == sorted(
        each[1:] for each in events if each[0] == "down"
    )
    assert (len(events), len({pid for *_, pid in events})) == (8, 2)


def test_pytests_own_features_reach_across(project):
    project.write(
        "test_features.py",
        """
        import logging, warnings
        import pytest, torch

        def test_local_file(tmp_path): (tmp_path / "local.txt").touch()

        def test_features(kernopt, tmp_path, capsys, record_property):
            (tmp_path / "worker.txt").touch()
            print("caught")
            assert capsys.readouterr().out == "caught\\n"
            record_property("value", torch.ones(1))
            warnings.warn("careful", DeprecationWarning)
            logging.getLogger().error("logged")

        def test_assert(kernopt): assert [1, 2] == [1, 3]
        def test_skip(kernopt): pytest.skip("not today")
        def test_flood(kernopt): print("x" * 3_000_000)
        """,
    )
    args = ("-o", "junit_family=xunit1", "--junitxml=out.xml", "--log-file=out.log")
    result = project.run("--basetemp=base", *args)
    result.assert_outcomes(passed=3, failed=1, skipped=1, warnings=1)
    result.stdout.fnmatch_lines_random(
        [
            "*At index 1 diff: 2 != 3",
            "*DeprecationWarning: careful",
            "ERROR *logged",
            "SKIPPED*test_features.py:*not today",
            "?1,951,425 bytes left out?",
        ]
    )
    assert {path.name for path in project.path.glob("base/**/*.txt")} == {"local.txt", "worker.txt"}
    assert 'value="tensor([1.])"' in (project.path / "out.xml").read_text()
    project.run("--lf").assert_outcomes(failed=1)


def test_with_capture_off_output_is_shown_and_pytest_exit_ends_the_session(project):
    project.write(
        "test_exit.py",
        """
        import pytest
        def test_prints(kernopt): print("shown at once")
        def test_exits(kernopt): pytest.exit("enough", 7)
        def test_never(kernopt): assert False
        """,
    )
    result = project.run("-s", "-rN")
    assert result.ret == 7
    result.stdout.fnmatch_lines(["*shown at once", "*enough*"])


def test_pytest_timeouts_deadline_is_adopted(project):
    project.write(
        "test_slow.py",
        """
        import time, pytest
        @pytest.mark.timeout(1, method="thread")
        def test_slow(kernopt): time.sleep(30)
        def test_after(kernopt): assert True
        """,
    )
    result = project.run()
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["hung: still running after 1 s*"])


def test_pytest_cov_sees_the_worker(project):
    project.write("library.py", "def twice(x):\n    return x * 2")
    project.write(
        "test_library.py",
        "import library\ndef test_twice(kernopt): assert library.twice(1) == 2",
    )
    result = project.run("--cov=library", "--cov-branch", "--cov-fail-under=100")
    assert result.ret == 0
    result.stdout.fnmatch_lines(["library.py * 100%"])


def test_an_id_that_differs_between_processes_is_explained(project):
    project.write(
        "test_ids.py",
        """
        import os, pytest
        @pytest.mark.parametrize("pid", [os.getpid()])
        def test_pid(kernopt, pid): assert pid
        """,
    )
    result = project.run()
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stdout.fnmatch_lines(["*did not collect test_pid*must be the same in every process*"])


def test_pdb_runs_in_pytests_own_process(project):
    project.write(
        "test_here.py",
        f"import os\ndef test_here(kernopt): assert os.getppid() == {os.getpid()}",
    )
    project.run("--pdb").assert_outcomes(passed=1)
    project.run().assert_outcomes(failed=1)


def test_the_stack_of_a_hang_survives_tritons_compiler(project):
    project.write("empty.ttir", "module { tt.func public @empty() { tt.return } }")
    project.write(
        "test_compiled.py",
        """
        import time, pytest

        def test_compile(kernopt, monkeypatch):
            import triton
            from triton.backends.compiler import GPUTarget
            monkeypatch.setenv("TRITON_ALWAYS_COMPILE", "1")
            assert triton.compile("empty.ttir", GPUTarget("cuda", 90, 32)).asm["cubin"]

        @pytest.mark.timeout(1)
        def test_hang(kernopt): time.sleep(30)
        """,
    )
    result = project.run()
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["hung: *", "*in test_hang"])


def test_the_collector_that_was_paused_for_torch_runs_again(project):
    project.write("test_gc.py", "import gc\ndef test_gc(kernopt): assert gc.isenabled()")
    project.run().assert_outcomes(passed=1)
