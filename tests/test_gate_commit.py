"""The regression gate, against an earlier commit."""

import os
import subprocess

import pytest

from pytest_kernopt.base.errors import SetupError
from pytest_kernopt.gate.checkout import find_commit, lay_out

LIBRARY = """
    import functools, time
    import torch
    from library.knobs import SECONDS

    def negate(x, seconds=SECONDS):
        time.sleep(seconds)
        return -x

    def steady(x): return negate(x, 0.004)

    def lazy(x):
        from library import late
        return negate(x, late.SECONDS)

    tuned = functools.partial(negate, seconds=SECONDS)

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x): return negate(x)

    class Layer(torch.nn.Module):
        def forward(self, x): return negate(x)

    def factory(): return lambda x: negate(x)
"""
TESTS = """
    import functools, pytest, torch
    import installed, library.ops
    from library import fragile, ops

    def helper(x): return ops.negate(x)

    CANDIDATES = dict(
        function=ops.negate,
        in_a_lambda=lambda x: library.ops.negate(x),
        helper=helper,
        partial=functools.partial(ops.negate),
        library_partial=ops.tuned,
        autograd=ops.Function.apply,
        layer=torch.nn.Sequential(ops.Layer()),
        lazy=ops.lazy,
        steady=ops.steady,
        new=ops.new,
        made_by_a_factory=ops.factory(),
        torchs=torch.neg,
        installed=lambda x: installed.negate(ops.negate(-x, 0)),
        crashed_then=fragile.negate,
        after_the_crash=ops.negate,
    )

    @pytest.mark.parametrize("name", CANDIDATES)
    def test_case(kernopt, name):
        case = kernopt.case(CANDIDATES[name], torch.neg, inputs=lambda: torch.rand(4))
        case.check(off="all")
        case.benchmark()

    def test_operator(kernopt):
        from library import registered
        kernopt.case(registered.negate, torch.neg, inputs=lambda: torch.rand(4)).benchmark()

    @pytest.mark.kernel("../problem/moved.py")
    @pytest.mark.shapes(rows=8, columns=16)
    def test_file(kernel): kernel.benchmark()
"""
OPERATOR = """
    import time, torch
    from library.knobs import SECONDS

    @torch.library.custom_op("library::negate", mutates_args=())
    def operator(x: torch.Tensor) -> torch.Tensor:
        time.sleep(SECONDS)
        return -x

    def negate(x): return torch.ops.library.negate(x)
"""


def git(project, *arguments):
    return subprocess.check_output(["git", *arguments], cwd=project.path, text=True).strip()


def test_each_kind_of_candidate_meets_its_earlier_self_or_says_why_not(project):
    project.write("pytest.ini", "[pytest]\npythonpath = src env/site-packages")
    project.write(".gitignore", "_version.py\nenv/\n__pycache__/")
    project.write("src/library/__init__.py", "from library import _version")
    project.write("src/library/_version.py", "")
    project.write("src/library/ops.py", LIBRARY)
    project.write("src/library/registered.py", OPERATOR)
    project.write("src/library/fragile.py", "import os\ndef negate(x): os.abort()")
    for folder in ("other", "env/site-packages"):
        project.write(f"{folder}/installed.py", "def negate(x): return -x")
    project.doubling("problem").write(
        "problem/double.py",
        "from library import ops\ndef custom_kernel(x): return ops.negate(x) * -2",
    )
    for name in ("knobs", "late"):
        project.write(f"src/library/{name}.py", "SECONDS = 0.002")
    project.commit()

    for name in ("knobs", "late"):
        project.write(f"src/library/{name}.py", "SECONDS = 0.01")
    project.write("src/library/ops.py", LIBRARY + "\n    def new(x): return -x")
    project.write("src/library/fragile.py", "def negate(x): return -x")
    project.write("tests/test_library.py", TESTS)
    git(project, "mv", "problem/double.py", "problem/moved.py")
    index = (project.path / ".git/index").read_bytes()
    result = project.run(
        *("tests", "--kernopt-baseline=git:HEAD", "--kernopt-max-regression=50%"),
        *("--junitxml=env/out.xml", "-p", "no:cacheprovider", "--benchmark-storage=env"),
    )
    slower = (
        "function in_a_lambda helper partial library_partial autograd layer lazy after_the_crash"
    )
    assert project.failures("env/out.xml").keys() == {
        *(f"test_case[{name}]" for name in slower.split()),
        "test_file[rows8-columns16]",
    }
    result.stdout.fnmatch_lines(
        [
            "test_case?steady? * ok",
            "NO BASELINE: test_case?new?: *src/library/ops.py had no new then",
            "NO BASELINE: test_case?made_by_a_factory?: *still runs today's src/library/ops.py",
            "NO BASELINE: test_case?torchs?: it runs no function that the repository had then",
            "NO BASELINE: test_case?installed?: it runs the installed copy of installed.py*",
            "NO BASELINE: test_case?crashed_then?: timing it in turns failed: crashed*SIGABRT*",
            "NO BASELINE: test_operator: loading it as it was then has replaced today's code",
            "GATE FAILED: 10 of 11 cases regressed from HEAD (*); 6 with no baseline",
        ]
    )
    assert (project.path / ".git/index").read_bytes() == index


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
