"""Search the knowledge base, and with --web the official documentation."""

import argparse
import contextlib
import json
import os
import textwrap
from pathlib import Path

from pytest_kernopt.backends.languages import backend_names
from pytest_kernopt.core.errors import SetupError
from pytest_kernopt.core.files import read_record
from pytest_kernopt.core.records import Record, to_plain
from pytest_kernopt.core.text import one_line
from pytest_kernopt.profiling.advice.entries import (
    MAX_QUERY,
    Entry,
    all_entries,
    backend_in,
    named_in,
    search,
)
from pytest_kernopt.profiling.diagnosis.comparison import longest_first
from pytest_kernopt.profiling.diagnosis.text import FINDINGS_SHOWN
from pytest_kernopt.runs.history import web_log
from pytest_kernopt.runs.history.layout import RESULT, StoredRun, run_here
from pytest_kernopt.runs.history.records import Evaluation

_ENTRIES_SHOWN = 4


class Answer(Record, frozen=True):
    """The entries and web pages that were found for one query."""

    query: str
    entries: tuple[Entry, ...]
    web: web_log.WebSearch | None


def declare(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("query", nargs="*", help="words, a finding's id, or entries such as triton/split_k")
    add("--run-dir", type=Path, metavar="DIR", help="with no query, ask about its latest findings")
    add("--backend", choices=backend_names(), help="default: the query's, else the run's, else all")
    add("--web", action="store_true", help="also send the query to Exa")


def run(options: argparse.Namespace) -> bool:
    query = " ".join(options.query).strip()
    if not query and options.run_dir is None:
        raise SetupError("give a query, such as `kernopt docs bank conflicts`, or --run-dir.")
    if len(query) > MAX_QUERY:
        raise SetupError(f"the query is over {MAX_QUERY} characters. Give a few keywords.")
    folder = options.run_dir or (run_here() if options.web else None)
    iteration = StoredRun.read(folder).next_proposal.parent if folder else None
    backend = options.backend or backend_in(query) or _backend_of(folder)
    if query:
        queries = {query: search(query, backend, _ENTRIES_SHOWN)}
    else:
        assert iteration is not None
        queries = _from_findings(read_record(iteration / RESULT, Evaluation), backend)
    answers = []
    for asked, found in queries.items():
        web = web_log.search_web(asked, backend, iteration) if options.web else None
        answers.append(Answer(asked, tuple(found), web))
    if options.json:
        print(json.dumps({"results": to_plain(answers)}, indent=1))
    else:
        print("\n\n".join("\n".join(_lines(answer, iteration)) for answer in answers))
    return not any(answer.web and answer.web.status == "refused" for answer in answers)


def _backend_of(folder: Path | None) -> str | None:
    with contextlib.suppress(SetupError, OSError):  # The backend only narrows the search.
        if folder := folder or run_here():
            latest = StoredRun.read(folder).next_proposal.parent
            backend = read_record(latest / RESULT, Evaluation).backend
            return backend if backend in backend_names() else None
    return None


def _from_findings(evaluation: Evaluation, backend: str | None) -> dict[str, list[Entry]]:
    """Return a query and its entries for each of the profile's first findings.

    A query holds no name or source of the user's, since it may go to the web.
    """
    if not evaluation.profile:
        raise SetupError("the run's latest iteration has no profile. Add --ncu, or give a query.")
    groups = longest_first(evaluation.profile)
    findings = [finding for group in groups for finding in group.longest.findings]
    entries = all_entries()
    queries: dict[str, list[Entry]] = {}
    for finding in findings:
        found = [entries[change.entry] for change in finding.changes if change.entry in entries]
        topic = f"{backend or 'cuda'} kernel {finding.id.replace('_', ' ')}"
        queries.setdefault(f"{topic}: {found[0].title}" if found else topic, found)
    if not queries:
        raise SetupError("the run's latest profile has no finding to ask about. Give a query.")
    return dict(list(queries.items())[:FINDINGS_SHOWN])


def _lines(answer: Answer, iteration: Path | None) -> list[str]:
    is_named = bool(named_in(answer.query))
    whole = answer.entries if is_named else answer.entries[:1]
    lines = [] if is_named else [f"query: {one_line(answer.query, MAX_QUERY)}", ""]
    lines += [f"[{entry.name}]\n{entry.text}" for entry in whole]
    lines += [f"also: {entry.name}: {entry.title}" for entry in answer.entries[len(whole) :]]
    if not answer.entries:
        lines.append("no entry matches. Try a finding's id, or words such as occupancy or split-K")
    return lines + (_web_lines(answer.web, iteration) if answer.web else [])


def _web_lines(web: web_log.WebSearch, iteration: Path | None) -> list[str]:
    if web.status != "done":
        return ["", f"NO WEB SEARCH: {web.message}. The results above are local."]
    if iteration is None:
        lines = ["", "web search, not counted or logged, as there is no run here:"]
    else:
        log = os.path.relpath(iteration / web_log.NAME)
        lines = ["", f"web search {web.number} of {web_log.MAX_SEARCHES}, logged in {log}:"]
    for hit in web.hits:
        lines += [f"  {hit.title}{'' if hit.is_official else ' (not official)'}", f"  {hit.url}"]
        lines += textwrap.wrap(hit.excerpt, 100, initial_indent="    ", subsequent_indent="    ")
    if not web.hits:
        lines.append("  nothing found; try other words")
    return lines
