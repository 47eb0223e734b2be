"""The regression gate, against an earlier commit."""

import json
import os
import subprocess

import pytest

from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.runs.gate.checkout import find_commit, lay_out
from pytest_kernopt.runs.gate.extensions import built_from

LIBRARY = """
    import enum, os, pathlib, time
    import torch
    from library.knobs import SECONDS

    os.environ.setdefault("LIBRARY_SECONDS", str(SECONDS))
    Mode = enum.Enum("Mode", "FAST SLOW")
    backend = 0.05

    def negate(x, seconds=SECONDS):
        time.sleep(seconds)
        return -x

    def by_mode(x, mode): return negate(x, SECONDS if mode is Mode.FAST else 0.05)
    def by_backend(x): return negate(x, backend)
    def by_file(x): return negate(x, float(pathlib.Path("tuning.txt").read_text()))
    def by_variable(x): return negate(x, float(os.environ["LIBRARY_SECONDS"]))

    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.seconds = SECONDS
        def forward(self, x): return negate(x, self.seconds)
"""
FRAGILE = """
    import os
    calls = list(range(8))
    def negate(x): os.abort()
    def tiring(x): return [calls.pop(), -x][1]
"""
TESTS = """
    import os, time, pytest, torch
    import installed
    from library import fragile, ops
    from library.knobs import SECONDS

    @pytest.fixture
    def timed(kernopt):
        def timed(candidate, size=4, name=None):
            case = kernopt.case(candidate, torch.neg, inputs=lambda: torch.rand(size), name=name)
            assert case.benchmark().timed
        return timed

    def in_the_test_file(x): return time.sleep({seconds}) or -x

    CANDIDATES = dict(
        constant=lambda x: ops.negate(x, SECONDS),
        enum=lambda x: ops.by_mode(x, ops.Mode.FAST),
        layer=ops.Layer(),
        file=ops.by_file,
        variable=ops.by_variable,
        own=in_the_test_file,
        torchs=torch.neg,
        installed=lambda x: installed.negate(ops.negate(-x, 0)),
        crashed_then=fragile.negate,
        raised_in_its_turn=fragile.tiring,
    )

    @pytest.mark.parametrize("name", CANDIDATES)
    def test_case(timed, name): timed(CANDIDATES[name])

    def test_steady_and_slower(timed, monkeypatch):
        monkeypatch.setattr(ops, "backend", 0.004)
        if {size} == 5: timed(ops.negate, name="added")
        timed(ops.by_backend, name="steady"), timed(ops.negate, name="slower")

    def test_other_inputs(timed): timed(ops.negate, size={size})

    @pytest.mark.kernel("../problem/{kernel}.py")
    @pytest.mark.shapes(rows=8, columns=16)
    def test_{kernel}(kernel): kernel.benchmark()
"""
NEW_TESTS = """
    def test_new_test(timed): timed(ops.negate)
    def test_new_function(timed): timed(ops.new)
    def test_new_in_this_file(timed): timed(in_the_test_file)

    def test_only_once(timed):
        assert not os.path.exists("ran")
        os.mkdir("ran")
        timed(ops.negate)
"""
TUNED = """
import torch, triton, triton.language as tl
from pytest_kernopt.backends.triton.autotune import Autotuners
import config

autotuners = Autotuners(is_interpreted=False)
autotuners.install()

EVEN = {
    "EVEN": lambda named: True,
}

def tuned(blocks, fastest, choices, kind=tl.int32, step=1):
    global LOADED
    LOADED = fastest  # As a path does, it differs between the two sides.
    config.KIND, config.STEP = kind, tl.constexpr(step)
    times = iter([1 + (block != fastest) for block in blocks] * 2)
    configs = [triton.Config({"BLOCK": block}) for block in blocks]

    @triton.autotune(LOADED and configs, [], do_bench=lambda call, quantiles: [next(times)] * 3)
    @triton.heuristics(EVEN)
    @triton.jit
    def fill(x, BLOCK: tl.constexpr, EVEN: tl.constexpr):
        tl.store(x, config.stepped(BLOCK).to(config.KIND))

    fill[(1,)](x := torch.zeros(1, dtype=torch.int32))
    with autotuners.sharing(choices) as chosen:
        fill[(1,)](x)
    print(x.item())
    return chosen

todays = tuned((1, 2), fastest=2, choices={})
tuned((1, 2), fastest=1, choices=todays)
tuned((1, 2, 4), fastest=4, choices=todays)
tuned((1, 2), fastest=1, choices=todays, kind=tl.int8)
tuned((1, 2), fastest=1, choices=todays, step=2)
"""
HELPER = """
import triton, triton.language as tl

@triton.jit
def stepped(block):
    return tl.full((), block + 0 * STEP, tl.int32)
"""


def test_each_kind_of_change_is_caught_or_has_its_reason(project):
    project.write("pytest.ini", "[pytest]\npythonpath = src\nkernopt_checks_off = all")
    project.write(".gitignore", "_version.py\nenv/\n__pycache__/")
    project.write("src/library/__init__.py", "from library import _version")
    project.write("src/library/_version.py", "")
    project.write("src/library/ops.py", LIBRARY)
    project.write("src/library/fragile.py", FRAGILE)
    site = project.path / "env/site-packages"
    for folder in ("other", site):
        project.write(f"{folder}/installed.py", "def negate(x): return -x")
    project.write("conftest.py", f"import sys\nsys.path.append({str(site)!r})")
    project.doubling("problem").write(
        "problem/double.py",
        "from library import ops\ndef custom_kernel(x): return ops.negate(x) * -2",
    )
    project.write("src/library/knobs.py", "SECONDS = 0.002")
    project.write("tuning.txt", "0.002")
    project.write("tests/test_library.py", TESTS.format(seconds=0.002, size=4, kernel="double"))
    project.commit()

    project.write("src/library/knobs.py", "SECONDS = 0.01")
    project.write("tuning.txt", "0.01")
    project.write("src/library/ops.py", LIBRARY + "\n    def new(x): return -x")
    project.write("src/library/fragile.py", "def negate(x): return -x\ntiring = negate")
    todays = TESTS.format(seconds=0.01, size=5, kernel="moved") + NEW_TESTS
    project.write("tests/test_library.py", todays)
    subprocess.run(["git", "mv", "problem/double.py", "problem/moved.py"], check=True)
    index = (project.path / ".git/index").read_bytes()
    gate = ("--kernopt-baseline=git:HEAD", "--kernopt-max-regression=50%")
    result = project.run("tests", *gate, "--junitxml=out.xml")

    failures = project.failures()
    assert failures.pop("test_only_once").startswith("the gate runs a test a second time")
    assert failures.keys() == {
        *(
            f"test_case[{name}]"
            for name in ("constant", "enum", "layer", "file", "variable", "own")
        ),
        *("test_steady_and_slower", "test_moved[rows8-columns16]", "test_new_test"),
    }
    result.stdout.fnmatch_lines(
        [
            "test_steady_and_slower/steady * ok",
            "test_steady_and_slower/slower * REGRESSED",
            "NO BASELINE: test_case?torchs?: it runs no function that the repository had then",
            "NO BASELINE: test_case?installed?: it runs the installed copy of installed.py*",
            "NO BASELINE: test_case?crashed_then?: *does not get as far there: crashed*SIGABRT*",
            "NO BASELINE: test_case?raised_in_its_turn?: *IndexError: pop from empty list",
            "NO BASELINE: test_steady_and_slower/added: *it times no such case",
            "NO BASELINE: test_other_inputs: its inputs were float32?4?, and are float32?5?",
            "NO BASELINE: test_new_function: *AttributeError*no attribute 'new'",
            "NO BASELINE: test_new_in_this_file: it runs no function that the repository had then",
            "GATE FAILED: 9 of 10 cases regressed from HEAD (*); 8 with no baseline",
        ]
    )
    assert (project.path / ".git/index").read_bytes() == index


def test_an_autotuner_takes_todays_choice_only_if_nothing_of_it_has_changed(project, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    project.write("config.py", HELPER)
    result = project.pytester.runpython(project.write("tuned.py", TUNED))
    assert result.outlines == ["2", "2", "4", "1", "1"]


def test_a_kernel_with_its_helper_under_xdist(project):
    project.doubling().write("knobs.py", "SECONDS = 0.002")
    project.write(
        "double.py",
        """
        import time, knobs
        def custom_kernel(data):
            time.sleep(knobs.SECONDS if len(data) == 8 else 0.006)
            return data * 2
        """,
    )
    project.commit()
    project.write("knobs.py", "SECONDS = 0.01")
    gate = ("--kernopt-baseline=git:HEAD", "--kernopt-max-regression=50%")
    result = project.run("--kernel=double.py", *gate, "-n2", "--junitxml=out.xml")
    result.assert_outcomes(passed=2, failed=1)
    assert list(project.failures()) == ["test_benchmark[rows8-columns16]"]


def test_paths_on_the_command_line_lead_to_the_commit(project, tmp_path):
    project.write("include/a.h", "")
    project.commit()
    root, checkout = project.path, lay_out(find_commit(project.path, "HEAD"), tmp_path)
    flags = "--kernopt-nvcc-flags=-I{0}/include -I{0} -I{1}/build -I{1}2"
    assert checkout.with_old_paths(flags.format(root, root)) == flags.format(checkout.folder, root)


@pytest.mark.needs_nvcc  # That takes a C compiler too.
def test_a_library_that_is_not_rebuilt_is_no_baseline_once_its_source_changes(project):
    project.write(".gitignore", "build")
    project.write("pause.c", "int usleep(unsigned); void wait_a_while() { usleep(2000); }")
    library = project.write("build/libpause.so", "")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, project.path / "pause.c"], check=True)
    project.write(
        "test_native.py",
        f"""
        import ctypes, torch
        def negate(x): return ctypes.CDLL({str(library)!r}).wait_a_while() * 0 - x
        def test_negate(kernopt):
            kernopt.case(negate, torch.neg, inputs=lambda: torch.rand(4)).benchmark()
        """,
    )
    project.commit()
    project.write("pause.c", "int usleep(unsigned); void wait_a_while() { usleep(9000); }")
    result = project.run("--kernopt-baseline=git:HEAD", "--kernopt-checks-off=all")
    result.stdout.fnmatch_lines(["NO BASELINE: *loads libpause.so, which *pause.c has changed*"])
    assert result.ret == pytest.ExitCode.TESTS_FAILED


def test_which_libraries_are_the_repositorys_own(tmp_path, monkeypatch):
    root, site = tmp_path / "repo", tmp_path / "repo/.venv/lib/site-packages"
    (info := site / "ours-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: ours")
    (info / "RECORD").write_text("by_pip.abi3.so,,")
    (info / "direct_url.json").write_text(json.dumps({"url": (root / "csrc").as_uri()}))
    (site / "by_pip.abi3.so").touch()
    (root / ".venv/pyvenv.cfg").touch()
    (root / "setup.py").write_text("CUDAExtension('named._C', [])")
    monkeypatch.syspath_prepend(site)
    ours = [site / "by_pip.abi3.so", site / "named/_C.abi3.so", root / "build/libk.so.1"]
    others = [site / "torch/_C.so", root / ".venv/lib/libz.so", root / ".t/cuda_utils.so"]
    found = built_from(root, list(map(str, [*ours, *others, tmp_path / "libc.so"])))
    assert sorted(found) == sorted(map(str, ours))


def test_a_checkout_has_what_an_archive_would_lack(project, tmp_path):
    project.write(".gitattributes", "kept.h export-ignore")
    project.write("kept.h", "old")
    project.write("third/header.h", "theirs")
    root, project.path = project.path, project.path / "third"
    project.commit()
    project.path = root
    project.commit()
    project.write("kept.h", "new")
    checkout = lay_out(find_commit(root, "HEAD"), tmp_path)
    assert checkout.then(root / "kept.h").read_text() == "old"
    assert checkout.then(root / "third/header.h").read_text() == "theirs"
    assert checkout.then(root) == checkout.folder
    project.write("third/header.h", "edited")
    (tmp_path / "again").mkdir()
    assert lay_out(checkout.commit, tmp_path / "again").then(root / "third/header.h") is None
    assert checkout.then(root / "absent.h") is checkout.then(root.parent) is None


def test_what_is_no_commit_is_refused(project, monkeypatch):
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", os.fspath(project.path.parent))
    with pytest.raises(SetupError, match="needs a repository"):
        find_commit(project.path, "HEAD")
    project.doubling().commit()
    for ref in ("origin/main", "--output=written", "HEAD:double.py", "0" * 40):
        with pytest.raises(SetupError, match=r"git knows no commit.*fetch-depth: 0"):
            find_commit(project.path, ref)
    assert not (project.path / "written").exists()
