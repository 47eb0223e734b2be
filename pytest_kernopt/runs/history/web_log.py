"""An iteration's web searches: their count, and their hits for the proposal to cite."""

from pathlib import Path
from typing import Literal

from pytest_kernopt.core.files import lock, read_record, timestamp, write_record
from pytest_kernopt.core.records import Record
from pytest_kernopt.profiling.advice import exa

NAME = "web_searches.json"
MAX_SEARCHES = 10
_REFUSAL = (
    f"this iteration has had its {MAX_SEARCHES} web searches. Settle on the best evidence that you "
    "have, or mark the point in the proposal for the next iteration"
)


class WebSearch(Record, frozen=True):
    query: str
    searched_at: str
    status: Literal["done", "failed", "refused"]
    # Why it failed or was refused.
    message: str = ""
    hits: tuple[exa.Hit, ...] = ()
    # Which of the iteration's searches it was. One that failed takes no turn.
    number: int | None = None


class WebLog(Record, frozen=True):
    searches: tuple[WebSearch, ...] = ()


def search_web(query: str, backend: str | None, iteration: Path | None) -> WebSearch:
    """With no iteration's folder, it is neither counted nor logged."""
    if iteration is None:
        return _search(query, backend)
    path = iteration / NAME
    with lock(path):  # Held while searching, so that searches side by side cannot pass the limit.
        log = read_record(path, WebLog) if path.exists() else WebLog()
        done = sum(each.status == "done" for each in log.searches)
        if done >= MAX_SEARCHES:
            return WebSearch(query, timestamp(), "refused", _REFUSAL)
        search = _search(query, backend)
        if search.status == "done":
            search = search.replace(number=done + 1)
        write_record(path, WebLog((*log.searches, search)))
    return search


def _search(query: str, backend: str | None) -> WebSearch:
    try:
        return WebSearch(query, timestamp(), "done", hits=exa.search(query, backend))
    except exa.SearchFailed as error:
        return WebSearch(query, timestamp(), "failed", str(error))
