"""The markers and fixtures, in a test suite."""

import pytest

pytestmark = pytest.mark.no_worker


@pytest.mark.parametrize("isolation", [[], ["--kernopt-no-isolation"]])
@pytest.mark.needs_worker
def test_markers_and_fixtures(project, isolation):
    project.doubling("op")
    project.write(
        "test_suite.py",
        """
        import pytest, torch
        import pytest_kernopt

        pytestmark = pytest.mark.kernel("op/double.py", ref="op/reference.py")

        def test_problems_shapes(kernel, shape):
            assert shape["rows"] in (3, 8, 16)
            kernel.check()

        @pytest.mark.shapes([{"rows": 1, "columns": 2}, {"rows": 2, "columns": 1}])
        def test_direct_calls(kernel, reference, shape):
            data = reference.generate_input(**shape)
            assert torch.equal(kernel(data), reference(data))
            assert isinstance(reference, pytest_kernopt.Reference)

        @pytest.mark.parametrize("shape", [{"rows": 2, "columns": 2}])
        def test_own_parameter(kernel):
            result = kernel.benchmark()
            assert isinstance(result, pytest_kernopt.Result)
            assert result.speedup == result.reference_us / result.median_us
            assert result.timer == "wall" and min(result.samples_us) > 0 and result.host_us > 0

        @pytest.mark.shapes(n=range(2), dtype=torch.float16)
        def test_functions(kernopt, shape):
            def inputs():
                return [torch.ones(3, device=kernopt.device, dtype=shape["dtype"])] * 2
            kernopt.case(lambda a, b: a + b, torch.add, inputs=inputs).check()
            off = kernopt.case(lambda a, b: a + b + 0.25, torch.add, inputs=inputs)
            with pytest.raises(AssertionError, match="3 of 3 elements differ"):
                off.check()
            with pytest.raises(AssertionError):
                off.benchmark()
            off.check(atol=0.5)

        @pytest.mark.shapes("tests")
        def test_in_place(kernopt):
            def double(x): x.mul_(2)
            def idle(x): pass
            kernopt.case(double, double, inputs=lambda: torch.ones(2)).check()
            with pytest.raises(AssertionError, match="left x as it was"):
                kernopt.case(idle, double, inputs=lambda: torch.ones(2)).check()

        def test_one_buffer_for_both_sides(kernopt):
            out = torch.zeros(2)
            case = kernopt.case(lambda: out.fill_(1), lambda: out.fill_(2), inputs=tuple)
            with pytest.raises(AssertionError):
                case.check()

        @pytest.mark.shapes(size=[1, 2])
        def test_shape_alone(shape):
            assert shape["size"] in (1, 2)
        """,
    )
    result = project.run("-W", "error", "--strict-markers", "--import-mode=importlib", *isolation)
    result.assert_outcomes(passed=12)
    result.stdout.fnmatch_lines(["PASSED *test_functions?n0-dtype_torch.float16?"])
    assert not list(project.path.rglob("optimize_runs"))


@pytest.mark.parametrize(
    ("answer", "code"),
    [
        ('(True, "Maximum error: 0.0")', 0),
        ('""', 0),
        ('"too far"', 1),
        ("None", 0),
        ("7", 4),
        ("fail()", 1),
    ],
)
def test_check_implementation_decides(project, answer, code):
    project.doubling()
    with (project.path / "reference.py").open("a") as file:
        file.write(
            f"def fail(): assert False\ndef check_implementation(data, output): return {answer}"
        )
    project.write("double.py", f"def custom_kernel(data): return data * {2 if code else 2.001}")
    assert project.run("--kernel=double.py", "-k", "test_check").ret == code


def test_two_problems_keep_their_like_named_modules_apart(project):
    for folder, factor in (("two", 2), ("three", 3)):
        project.doubling(folder)
        project.write(f"{folder}/utils.py", f"FACTOR = {factor}")
        project.write(
            f"{folder}/double.py",
            """
            def custom_kernel(data):
                import utils
                return data * utils.FACTOR
            """,
        )
    project.write("package/__init__.py", "")
    project.write("package/constants.py", "TWO = 2")
    project.write(
        "package/op.py", "from .constants import TWO\ndef custom_kernel(x): return x * TWO"
    )
    cases = [("two/double.py", 2), ("three/double.py", 3), ("two/double.py", 2)]
    project.write(
        "test_all.py",
        "import pytest\n"
        + "".join(
            f"@pytest.mark.kernel({path!r})\n@pytest.mark.shapes('tests')\n"
            f"def test_{number}(kernel): assert kernel(1) == {factor}\n"
            for number, (path, factor) in enumerate(cases)
        )
        + "@pytest.mark.kernel('package/op.py', ref='two')\ndef test_p(kernel): kernel.check()",
    )
    project.run().assert_outcomes(passed=6)


def test_misuse_fails_its_own_test_with_the_remedy(project):
    project.doubling()
    project.write(
        "test_misuse.py",
        """
        import pytest

        def test_no_candidate(kernel): pass

        @pytest.mark.kernel("gone.py")
        def test_missing_file(kernel): pass

        @pytest.mark.kernel("double.py", reference="reference.py")
        def test_bad_keyword(kernel): pass

        @pytest.mark.kernel("double.py")
        @pytest.mark.shapes(3, 4)
        def test_bad_shapes(kernel): pass

        @pytest.mark.kernel("double.py")
        @pytest.mark.shapes(rows=range(1000), columns=range(1000))
        def test_too_many(kernel): pass

        def test_late(request): request.getfixturevalue("kernopt")

        def test_fine(kernopt): assert kernopt.device.type == "cpu"
        """,
    )
    result = project.run()
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    result.assert_outcomes(passed=1, failed=1, errors=7)
    result.stdout.fnmatch_lines_random(
        [
            "*has no candidate. Add @pytest.mark.kernel*",
            "*gone.py does not exist*",
            "the kernel marker takes paths*",
            "the shapes marker takes dimensions*",
            "1,000,000 shapes are more than the limit of 10,000*",
            "*not only in getfixturevalue.",
        ]
    )


@pytest.mark.needs_worker
@pytest.mark.cold
def test_a_project_that_does_not_use_the_plugin_is_left_alone(project):
    project.write(
        "conftest.py",
        """
        import pytest

        def pytest_addoption(parser):
            parser.addoption("--ref")
            parser.addoption("--seed")

        def pytest_generate_tests(metafunc):
            if metafunc.function.__name__ == "test_generated":
                metafunc.parametrize("kernel,shape", [("rbf", 1)])

        @pytest.fixture
        def reference():
            return "mine"
        """,
    )
    project.write(
        "test_own.py",
        """
        import sys
        import pytest

        @pytest.mark.parametrize("kernel,shape", [("linear", (2, 3))])
        def test_parameters(kernel, shape, reference, request):
            assert (kernel, shape, reference) == ("linear", (2, 3), "mine")
            assert request.config.getoption("--ref") == "main"

        class TestFixtures:
            @pytest.fixture
            def kernel(self): return "own"
            @pytest.fixture(params=[1, 2])
            def shape(self, request): return request.param

            def test_fixtures(self, kernel, shape):
                assert kernel == "own"

        @pytest.mark.shapes(size=[1, 2])
        def test_generated(kernel, shape):
            assert (kernel, shape) == ("rbf", 1)
            heavy = {"torch", "triton", "pytest_kernopt.plugin.controller"}
            assert not heavy & set(sys.modules)
        """,
    )
    result = project.run("--ref=main", "--seed=1")
    result.assert_outcomes(passed=4)
    result.stdout.no_fnmatch_line("*kernopt:*")
