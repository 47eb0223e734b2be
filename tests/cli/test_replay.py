"""`kernopt replay`."""

import json

import pytest

from pytest_kernopt.cli.main import main

QUICK = ("-k", "rows16", "--warmup=0", "--repeat=21", "--benchmark-max-time=0.1")


def test_the_versions_become_a_new_run_in_their_order(project):
    project.doubling()
    project.sleeper("slow.py", 0.008)
    project.sleeper("wrong.py", 0, factor=3)
    project.sleeper("a:b.py", 0.002)
    project.run("--kernel=double.py", *QUICK)
    versions = ("slow.py", "wrong.py:Triple, 三倍", "a:b.py:less_sleep")
    done = project.kernopt("replay", *versions, "--json", *QUICK)
    result = json.loads(done.stdout.str())
    assert [(each["tags"], each["outcome"]) for each in result["iterations"]] == [
        (["baseline"], "positive"),
        (["triple", "三倍"], "rejected"),
        (["less_sleep"], "positive"),
    ]
    assert (done.ret, result["best_iteration"], len(project.runs())) == (0, 2, 2)
    assert result["speedup"]["low"] > 2
    done.stderr.fnmatch_lines(
        ["?2/3? wrong.py", "  wrong.py on * is wrong*", "NOT RUN ON A GPU*", "summary: *.md"]
    )


def test_it_fails_if_every_version_does(project, capsys):
    project.doubling().sleeper("wrong.py", 0, factor=3)
    assert main(["replay", "wrong.py", "wrong.py:again", "--run-dir=here", *QUICK]) == 1
    printed = capsys.readouterr()
    assert ("every version fails" in printed.err, "makes no new one" in printed.out) == (True, True)
    assert len(project.json("here/run_manifest.json")["iterations"]) == 1


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["double.py", "missing.py:idea"], "missing.py"),
        (["-k", "rows16", "double.py"], "must come before pytest's options"),
        (["double.py", "--kernopt-no-record"], "does not go with `kernopt replay`"),
        (["double.py", "--kernopt-tags=a"], "FILE:TAGS"),
        (["double.py", "double.py:" + "x" * 201], "at most 32 tags"),
        (["double.py", "--max-iterations=1"], "does not go with `kernopt replay`"),
        (["double.py", "--json", "double.py:idea"], "Name all the versions first"),
        (["double.py", "--run-dir=taken"], "already holds a run"),
        (["double.py", "--nonesuch=1"], "pytest recorded no iteration"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_recorded(project, capsys, arguments, said):
    project.doubling().write("taken/run_manifest.json", "{}")
    assert main(["replay", *arguments]) == 4
    assert said in capsys.readouterr().err
    assert not project.runs()
