"""The limit on the cache, and `kernopt cache`."""

import json
import os
import random
import time
from pathlib import Path

import pytest

from pytest_kernopt.cli.main import main
from pytest_kernopt.core import cache
from pytest_kernopt.core.errors import SetupError

DAY_S = 86400


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv(cache.VARIABLE, str(tmp_path / "cache"))
    return tmp_path / "cache"


def add(root, kind, name, days_old, nbytes=1000):
    (folder := root / kind / cache.digest(name)).mkdir(parents=True)
    (folder / "library").write_bytes(bytes(nbytes))
    os.utime(folder, (time.time() - days_old * DAY_S,) * 2)
    return folder


def test_eviction_takes_the_fewest_of_the_oldest_and_spares_what_is_in_use():
    draw = random.Random(0)
    for _ in range(300):
        present = [
            cache.Entry(Path(str(number)), draw.randrange(1, 100), -draw.uniform(0, 10_000))
            for number in range(draw.randrange(12))
        ]
        limit = draw.randrange(400)
        chosen = cache.to_evict(present, limit, now=0)
        kept = [entry for entry in present if entry not in chosen]
        left = sum(entry.nbytes for entry in kept)
        assert left <= limit or all(entry.used_at > -3600 for entry in kept)
        assert all(old.used_at <= min([-3600, *(one.used_at for one in kept)]) for old in chosen)
        assert not chosen or left + chosen[-1].nbytes > limit


def test_trimming_goes_by_use_and_touches_nothing_else(root, tmp_path):
    kinds = cache.CUDA_BUILDS, cache.EXTENSIONS, cache.SWEEPS
    old, used, newer = (add(root, kind, kind, 9 - age) for age, kind in enumerate(kinds))
    (own := root / "cuda/notes").mkdir()
    (source := tmp_path / "source").mkdir()
    (source / "kernel.cu").write_bytes(bytes(50_000))
    (old / cache.SOURCE_LINK).symlink_to(source)
    os.utime(old, (0, 0))
    assert cache.entry(cache.EXTENSIONS, used.name) == used
    cache.trim(1500)
    assert [path.exists() for path in (old, newer, used, own)] == [False, False, True, True]
    assert (source / "kernel.cu").exists()


def test_the_command_shows_and_clears(root, capsys):
    assert main(["cache"]) == 0
    assert "0 B of at most 5.00 GiB" in capsys.readouterr().out
    add(root, "cuda", "one", 0), add(root, "cuda", "two", 0), add(root, "sweeps", "three", 0, 48)
    main(["cache", "--json"])
    assert json.loads(capsys.readouterr().out)["kinds"]["cuda"] == {"entries": 2, "bytes": 2000}
    main(["cache", "--clear"])
    assert "removed 2.00 KiB" in capsys.readouterr().out
    assert list(root.glob("*/*")) == []


@pytest.mark.parametrize(
    ("text", "nbytes"), [("500M", 500 << 20), (" 1.5 GiB", 3 << 29), ("2gb", 2 << 30), ("0B", 0)]
)
def test_a_limit_as_people_type_it(monkeypatch, text, nbytes):
    monkeypatch.setenv(cache.LIMIT_VARIABLE, text)
    assert cache.limit_bytes() == nbytes


@pytest.mark.parametrize("text", ["20", "-1G", "lots", "1,5G"])
def test_a_limit_that_could_mean_anything_is_refused(monkeypatch, text):
    monkeypatch.setenv(cache.LIMIT_VARIABLE, text)
    with pytest.raises(SetupError, match="500M"):
        cache.limit_bytes()


@pytest.mark.no_worker
def test_a_session_trims_it(project, root, monkeypatch):
    monkeypatch.setenv(cache.VARIABLE, str(root))
    monkeypatch.setenv(cache.LIMIT_VARIABLE, "1K")
    old, new = add(root, "cuda", "old", 2), add(root, "cuda", "new", 1)
    assert project.doubling().run("--kernel=double.py", "-k", "check").ret == 0
    assert (old.exists(), new.exists()) == (False, True)
