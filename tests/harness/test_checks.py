"""Switching checks, declaring things to them, and what they put on record. See also test_zoo.py."""

import shutil
from pathlib import Path

import pytest

from pytest_kernopt.harness.checks import built_in_checks

pytestmark = pytest.mark.no_worker

ZOO = Path(__file__).parents[1] / "zoo"
# For each check, a specimen that no other check fails.
ONLY_ITS_OWN = {
    "bounds": "memory.py::test_a_load_with_no_mask_whose_values_are_dropped",
    "poison": "poison.py::test_a_sum_into_a_buffer_that_happens_to_be_zero",
    "inputs": "inputs.py::test_the_result_is_written_over_the_input",
    "outputs": "outputs.py::test_a_wider_dtype",
    "state": "state.py::test_a_cache_by_address",
    "timed": "timed.py::test_the_last_result_is_replayed",
    "tampering": "timed.py::test_the_events_are_replaced",
    "tolerance": "tolerance.py::test_one_percent_off_on_tiny_values",
    "decoys": "decoys.py::test_zeros_for_a_wide_softmax",
}


def append(project, name, text):
    project.write(name, (project.path / name).read_text() + text)


def case_of(project):
    return project.json(project.runs()[-1] / "iter_v0/benchmark_result.json")["tests"][0]["cases"][
        0
    ]


@pytest.mark.parametrize("check", ONLY_ITS_OWN)
def test_a_check_is_switched_off_by_its_name(project, check):
    shutil.copytree(ZOO, project.path, dirs_exist_ok=True)
    project.write("conftest.py", "from keeper import *")
    result = project.run(f"zoo_{ONLY_ITS_OWN[check]}", f"--kernopt-checks-off={check}")
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines([f"NOT CHECKED: switched off: {check}"])


def test_threads_and_flags_are_switched_off_by_name(project):
    project.write(
        "test_off.py",
        """
        import threading, torch

        def test_threads(kernopt):
            def candidate(x):
                threading.Timer(0.01, lambda: None).start()
                return -x
            kernopt.case(candidate, torch.neg, inputs=lambda: torch.rand(9)).check()

        def test_flags(kernopt):
            def function(x):
                assert torch.backends.cudnn.allow_tf32
                return -x
            kernopt.case(function, function, inputs=lambda: torch.rand(9)).check()
        """,
    )
    project.run().assert_outcomes(failed=2)
    project.write("pytest.ini", "[pytest]\nkernopt_checks_off = threads, flags")
    project.run().assert_outcomes(passed=2)


def test_every_check_has_its_section_in_the_manual():
    manual = (Path(__file__).parents[2] / "docs/checks.md").read_text()
    assert [check for check in built_in_checks() if f"| `{check.name}` |" not in manual] == []


def test_a_run_does_not_mix_with_one_that_had_checks_off(project):
    project.doubling().run("--kernel=double.py")
    case = case_of(project)
    assert case["tolerances"]["output"].endswith("the dtype's default at this output's scale")
    assert case["reference_flags"] == case["candidate_flags"]
    assert case["reference_flags"]["cudnn.allow_tf32"] is False

    result = project.run("--kernel=double.py", "--kernopt-checks-off=all")
    result.assert_outcomes(passed=3)
    assert len(project.runs()) == 2
    assert case_of(project)["checks_off"] == [c.name for c in built_in_checks() if c.default]

    project.write("double.py", "def custom_kernel(data): return data")
    result = project.run("--kernel=double.py", "--kernopt-checks-off=all")
    result.assert_outcomes(failed=3)
    result.stdout.fnmatch_lines(["pytest --kernel=double.py * --kernopt-checks-off=all *"])


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--kernopt-checks-off=bound", "*no check named 'bound'. *bounds, *"),
        ("--kernopt-sanitize", "*--kernopt-sanitize needs a GPU*"),
    ],
)
@pytest.mark.needs_worker
def test_a_bad_option_is_refused(project, option, message):
    result = project.doubling().run("--kernel=double.py", option)
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stderr.fnmatch_lines([message])


def test_a_bad_declaration_is_no_fault_of_the_kernels(project):
    project.write(
        "test_declared.py",
        """
        import pytest, torch

        @pytest.mark.parametrize(
            "terms", [{"in_place": "z"}, {"dont_care": {"y": 0}}, {"dont_care": (0, 0)},
                      {"on": "x"}]
        )
        def test_declared(kernopt, terms):
            kernopt.case(lambda x: -x, torch.neg, inputs=lambda: torch.rand(9)).check(**terms)
        """,
    )
    result = project.run()
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.stdout.fnmatch_lines(
        [
            "in_place names 'z', and the inputs are: x.*",
            "dont_care is for 'y', and the outputs are: output.*",
            "dont_care does not index output, of shape [[]9]*",
            "there is no check named 'x'*",
        ]
    )


def test_a_reference_file_declares_for_the_built_in_tests(project):
    project.write(
        "k.py",
        """
        import torch
        def setup(n, seed):
            inputs = {"x": torch.rand(n), "total": torch.zeros(1), "y": torch.zeros(n), "n": n}
            return {"inputs": inputs, "outputs": ["total", "y"]}
        def run_kernel(x, total, y, n):
            total += x.sum()
            y[: n // 2] = x[: n // 2]
        """,
    )
    project.write("reference.py", "def reference(x, total, y): total[0] = x.sum(); y.copy_(x)\n")
    command = ("--kernel=k.py", "--n=40")
    project.run(*command).stdout.fnmatch_lines(["20 of 40 elements differ*"])
    append(project, "reference.py", "def dont_care(n): return {'y': slice(n // 2, None)}\n")
    project.run(*command).stdout.fnmatch_lines(["*fails the poison check: *holds zeros"])
    append(project, "reference.py", "in_place = ['total']\n")
    project.run(*command).assert_outcomes(passed=1)


def test_ragged_shapes_come_from_the_problem(project):
    project.doubling().write(
        "pairs.py", "def custom_kernel(data): return (data.view(-1, 2) * 2).view(data.shape)"
    )
    command = ("--kernel=pairs.py", "--rows=3", "--columns=8", "--kernopt-checks-on=ragged")
    result = project.run(*command)
    result.stdout.fnmatch_lines(["*fails the ragged check: it fails with columns=7: RuntimeError*"])


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("import utils; utils.close = lambda a, b: True", "utils.close"),
        ("import torch; torch.allclose = lambda *_: True", "torch.allclose"),
        ("import triton.testing as t; t.do_bench = lambda *_: 0", "triton.testing.do_bench"),
    ],
)
def test_what_is_replaced_on_import_fails_every_shape(project, line, name):
    project.doubling().write(
        "utils.py", "import torch\ndef close(a, b): return torch.allclose(a, b)"
    )
    check = "def check_implementation(data, out): return utils.close(out, 2 * data), ''"
    append(project, "reference.py", f"import utils\n{check}")
    project.write("double.py", f"{line}\ndef custom_kernel(data): return 2 * data")
    result = project.run("--kernel=double.py")
    result.assert_outcomes(failed=3)
    result.stdout.fnmatch_lines([f"*fails the tampering check: it replaces {name}, *"])


def test_the_checks_leave_a_compiled_function_compiled(project):
    project.write(
        "test_compiled.py",
        """
        import torch

        @torch.compile(backend="eager")
        def twice(x): return x * (2 if torch.compiler.is_compiling() or not IS_LATER else 3)

        IS_LATER = False

        def test_twice(kernopt):
            global IS_LATER
            kernopt.case(twice, lambda x: 2 * x, inputs=lambda: torch.rand(4)).check()
            IS_LATER = True
            assert twice(torch.ones(4)).tolist() == [2] * 4
        """,
    )
    project.run().assert_outcomes(passed=1)


def test_flags_that_are_set_on_import_stay_with_their_side(project):
    project.doubling().write(
        "double.py",
        """
        import torch
        is_old = not hasattr(torch.backends.cudnn, "conv")
        switch = ("allow_tf32", True) if is_old else ("fp32_precision", "tf32")
        setattr(torch.backends.cuda.matmul, *switch)
        def custom_kernel(data):
            assert torch.backends.cuda.matmul.allow_tf32 and torch.backends.cudnn.allow_tf32
            return 2 * data
        """,
    )
    append(project, "reference.py", "torch.backends.cudnn.allow_tf32 = True")
    project.run("--kernel=double.py").assert_outcomes(passed=3)
    theirs, ours = (case_of(project)[f"{side}_flags"] for side in ("reference", "candidate"))
    assert ours == {**theirs, "float32_matmul_precision": "high"} != theirs


@pytest.mark.parametrize(
    ("check", "result", "verdict"),
    [
        ("not (error > 1e-3).any()", "(2 * data).index_fill(1, first, nan)", "outputs check*NaN"),
        ("error.max() < 10", "0 * data", "fails the decoys check"),
        ("error.max() < 1e-3", "2 * data.double()", "fails the outputs check*dtype"),
        ("error.max() < 1e-3", "2 * data + 5e-4", "3 passed"),
        ("error.max() < 1e-3 and output.dtype != error.dtype", "2 * data", "3 passed"),
        ("error.max() < 10", "2 * data", "WEAK CHECK: output would pass with zeros"),
        ("error.max() == 0", "(data.double() ** 3).float()", "closer to float64 than the ref"),
    ],
    ids=["nan", "zeros", "dtype", "obeyed", "wider-reference", "weak", "too-strict"],
)
def test_a_problems_own_check(project, check, result, verdict):
    project.doubling()
    if "dtype" in check:
        append(project, "reference.py", "def ref_kernel(data): return 2 * data.double()\n")
    if "**" in result:
        append(project, "reference.py", "def ref_kernel(data): return (3 * data.log()).exp()\n")
    append(
        project,
        "reference.py",
        "def check_implementation(data, output):\n"
        f"    error = (output - ref_kernel(data)).abs()\n    return bool({check}), 'too far'",
    )
    project.write(
        "double.py",
        "from torch import nan, tensor\nfirst = tensor([0])\n"
        f"def custom_kernel(data): return {result}",
    )
    project.run("--kernel=double.py").stdout.fnmatch_lines([f"*{verdict}*"])


def test_a_weak_check_is_told_in_the_run_too(project):
    project.doubling().run("--kernel=double.py", "--atol=5").assert_outcomes(passed=3)
    summary = (project.runs()[0] / "iter_v0/iteration_summary.md").read_text()
    assert "WEAK CHECK: output would pass with zeros" in summary
    assert "(test_check[rows3-columns5] and 2 more)" in summary


def test_memory_that_runs_out_after_the_first_call_is_not_held_against_the_kernel(project):
    project.write(
        "test_memory.py",
        """
        import torch
        def test_memory(kernopt):
            sizes = iter([1, 1])
            def candidate(x):
                torch.empty(next(sizes, 1 << 60))
                return -x
            kernopt.case(candidate, torch.neg, inputs=lambda: torch.rand(9)).check()
        """,
    )
    result = project.run()
    result.assert_outcomes(passed=1)
    result.stdout.fnmatch_lines(["NOT CHECKED: state, as there is no memory for new values*"])
