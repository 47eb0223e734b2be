"""Projects whose options, folders or ini files differ from the usual."""

import shlex

import pytest

from pytest_kernopt.plugin import options

pytestmark = pytest.mark.no_worker

OWN_OPTIONS = """
    def pytest_addoption(parser):
        parser.addoption("--kernel", default="none")
        parser.addoption("--ncu", default="none")
"""


@pytest.mark.parametrize("folder", [".", "deep/er"])
def test_a_conftest_may_have_our_short_options(project, folder):
    project.write(f"{folder}/conftest.py", OWN_OPTIONS)
    project.write(
        f"{folder}/test_own.py",
        """
        def test_own(pytestconfig):
            assert pytestconfig.getoption("--kernel") == pytestconfig.getoption("--ncu") != None
        """,
    )
    theirs = ("--kernel=linux", "--ncu", "linux") if folder == "." else ()
    project.pytester.runpytest_subprocess(*theirs).assert_outcomes(passed=1)


def test_there_our_options_go_by_their_full_names(project):
    project.doubling().write("conftest.py", OWN_OPTIONS)
    project.sleeper("double.py", 0, factor=3)
    result = project.run("--kernopt-kernel=double.py", "--rows=2", "-k", "test_check")
    result.stdout.fnmatch_lines(["double.py on rows2-* is wrong*", "pytest --kernopt-kernel=dou*"])


@pytest.mark.parametrize("is_loaded_late", [False, True])
def test_the_short_names_work_from_a_file_and_when_a_conftest_loads_us(
    project, monkeypatch, is_loaded_late
):
    if is_loaded_late:
        monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    project.doubling().write("conftest.py", "pytest_plugins = ['pytest_kernopt.plugin']")
    project.write("arguments", "--kernel=double.py\n--collect-only")
    result = project.pytester.runpytest_subprocess("@arguments")
    result.stdout.fnmatch_lines(["*3 tests collected*"])


def test_an_argument_file_that_names_itself(tmp_path):
    (path := tmp_path / "arguments").write_text(f"-q\n@{path}")
    with pytest.raises(pytest.UsageError, match="names itself"):
        options._words_of(f"@{path}")


def test_elsewhere_getoption_takes_the_short_names(project):
    project.write(
        "test_own.py",
        """
        def test_own(pytestconfig):
            assert [*map(pytestconfig.getoption, ("--kernel", "--ncu"))] == [None, False]
        """,
    )
    project.pytester.runpytest_subprocess().assert_outcomes(passed=1)


@pytest.mark.parametrize("name", ["kernopt", "pytest_kernopt.plugin"])
def test_either_name_switches_the_plugin_off(project, name):
    result = project.pytester.runpytest_subprocess("-p", f"no:{name}", "--kernopt-strict")
    result.stderr.fnmatch_lines(["*unrecognized arguments: --kernopt-strict"])


@pytest.mark.needs_worker
def test_a_folder_may_have_brackets_and_colons_in_its_name(project):
    folder = "gemm [old]/a::b"
    project.doubling(folder).write("pytest.ini", "[pytest]\nkernopt_checks_off = all")
    project.sleeper(f"{folder}/double.py", 0, factor=3)
    result = project.run(f"--kernel={folder}/double.py", "-k", "rows3")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["*wrong result in task.yml::test_check?rows3-columns5?"])
    command = next(line for line in result.outlines if line.startswith("pytest '--kernel"))
    project.run("--kernopt-no-isolation", *shlex.split(command)[1:]).assert_outcomes(failed=1)


@pytest.mark.parametrize(
    ("line", "more"),
    [
        ("kernopt_arch = volta", ()),
        ("kernopt_nvcc_flags = '-a", ()),
        ("kernopt_max_regression = much", ()),
        ("kernopt_ncu_bin = /nope", ("--ncu",)),
    ],
)
def test_a_bad_ini_value_is_blamed_on_its_key(project, line, more):
    project.doubling().write("pytest.ini", f"[pytest]\n{line}")
    key, said = line.split()[0], project.run("--kernel=double.py", *more).stderr
    said.fnmatch_lines([f"*{key} is set in *pytest.ini*"])
    assert "--" + key.removeprefix("kernopt_").replace("_", "-") not in said.str()


def test_a_bad_override_is_blamed_on_no_file(project):
    said = project.doubling().run("--kernel=double.py", "-okernopt_cache=hot").stderr
    said.fnmatch_lines(["*kernopt_cache in an override: 'hot' is not one of cold, warm, steady"])
