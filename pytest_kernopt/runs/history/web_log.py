"""Counts an iteration's web searches, and logs their hits for the proposal to cite."""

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
    # This says why it failed or was refused.
    message: str = ""
    hits: tuple[exa.Hit, ...] = ()
    # An iteration's searches are numbered from 1. One that failed is not counted.
    number: int | None = None


class WebLog(Record, frozen=True):
    searches: tuple[WebSearch, ...] = ()


def search_web(query: str, backend: str | None, iteration: Path | None) -> WebSearch:
    """Search the web, unless the iteration in that folder has had its searches.

    Without an iteration's folder, the search is neither counted nor logged.
    """
    if iteration is None:
        return _search(query, backend)
    path = iteration / NAME
    with lock(path):  # It is held while searching, so that parallel searches keep to the limit.
        log = read_record(path, WebLog) if path.exists() else WebLog()
        done = sum(earlier.status == "done" for earlier in log.searches)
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
