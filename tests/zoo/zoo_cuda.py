import re
from pathlib import Path

import pytest
from parts import faulty, gpu, remarked

SOURCE = Path(__file__).with_name("double.cu").read_text()
NAMES = re.findall(r"\w+", re.search(r"enum Specimen \{(.*?)\}", SOURCE, re.DOTALL)[1])
FAULTS = {
    "reads_past_the_end": ("bounds", "reads past the end of x*read*twice at double.cu:"),
    "reads_before_the_start": ("bounds", "reads before the start of x"),
    "writes_past_the_end": ("bounds", "writes past the end of y"),
    "writes_before_the_start": ("bounds", "writes before the start of y"),
    "loads_four_at_a_time_too_far": ("bounds", "reads past the end of x"),
    "writes_past_its_own_memory": ("bounds", "past the end of the memory from cudaMalloc"),
    "writes_far_away": ("bounds", "far outside any tensor"),
    "rounds_its_grid_down": ("poison", "232 elements of y are never written"),
    "adds_to_memory_of_its_own": ("poison", "holds zeros"),
    "adds_to_shared_memory": ("poison", "holds zeros"),
    "casts_away_const": ("inputs", "changes its input x"),
    "uses_its_input_as_scratch": ("inputs", "changes its input x*only [[]0]"),
    "stores_integers": (None, "elements differ"),
    "divides_zero_by_zero": (None, "1 of them are NaN"),
    "works_only_once": ("state", "wrong on its second call"),
    "keeps_the_first_pointer": ("state", "inputs at new addresses"),
    "never_resets_its_counter": ("state", "wrong on its second call"),
    "stops_working_when_timed": ("timed", "a timed call is wrong"),
    "leaves_a_new_stream": ("streams", "twice*never joins"),
    "leaves_a_forked_stream": ("streams", "twice*never joins"),
    "goes_through_half": (None, "looks like TF32 or float16"),
    "assumes_alignment": ("offset", "x starts one element into its memory"),
}
pytestmark = gpu


def specimen(name):
    marks = [faulty(*FAULTS[name])] if name in FAULTS else []
    return pytest.param({"n": 1000, "specimen": NAMES.index(name)}, id=name, marks=marks)


@pytest.fixture
def shape(dimensions):
    return dimensions


@pytest.mark.kernel("double.cu", ref="double_reference.py")
@pytest.mark.parametrize("dimensions", list(map(specimen, NAMES)))
def test_double(kernel, dimensions):
    kernel.check(on="offset" if NAMES[dimensions["specimen"]] == "assumes_alignment" else ())
    kernel.benchmark()


@pytest.mark.kernel("softmax.cu", ref="softmax_reference.py")
@pytest.mark.parametrize(
    "dimensions",
    [
        pytest.param({"rows": 4, "n": 32768, "specimen": number}, id=name, marks=mark)
        for number, name, mark in [
            (0, "sound", remarked("WEAK CHECK: y would pass with zeros")),
            (1, "zeros", faulty("decoys", "so would a decoy")),
            (2, "constant", faulty("decoys", "so would a decoy")),
        ]
    ],
)
def test_softmax(kernel, dimensions):
    kernel.check()


@pytest.mark.kernel("streamed.cu", ref="double_reference.py")
@pytest.mark.parametrize(
    "dimensions",
    [
        pytest.param({"n": 1000, "specimen": number}, id=name, marks=mark)
        for number, name, mark in [
            (0, "on_its_stream", ()),
            (1, "launch", faulty("graph", "on the caller's stream")),
            (2, "memset", faulty("graph", "on the caller's stream")),
        ]
    ],
)
def test_streams(kernel, dimensions):
    kernel.check(on="graph")
