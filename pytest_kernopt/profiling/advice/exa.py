"""Searches the web through Exa's MCP server."""

import asyncio
import importlib.util
import json
import logging
import os
import re
from typing import Any
from urllib.parse import urlsplit

from pytest_kernopt.backends.languages import backend_names, languages
from pytest_kernopt.core.records import Record
from pytest_kernopt.core.text import one_line

URL_VARIABLE, KEY_VARIABLE = "KERNOPT_EXA_URL", "EXA_API_KEY"

# No other search tool takes domains. The server offers this one only when the address names it.
_TOOL = "web_search_advanced_exa"
_URL = f"https://mcp.exa.ai/mcp?tools={_TOOL}"
_HITS, _EXCERPT_LENGTH, _TIMEOUT_S = 5, 600, 45


class Hit(Record, frozen=True):
    """A page that the search found."""

    title: str
    url: str
    excerpt: str
    is_official: bool


class SearchFailed(Exception):
    """The search gave no answer. The message is one line, and never holds the API key."""


def search(query: str, backend: str | None) -> tuple[Hit, ...]:
    """Search the backend's official documentation, and the whole web if that has nothing."""
    if not importlib.util.find_spec("mcp"):
        raise SearchFailed("it needs Python 3.11 and `pip install 'pytest-kernopt[web]'`")
    if not re.fullmatch(r"[!-~]*", _key()):
        raise SearchFailed(f"{KEY_VARIABLE} holds a space or a character that no key has")
    names = [backend] if backend else backend_names()
    sites = (site for name in names for site in languages()[name].official_sites)
    domains = list(dict.fromkeys(sites))
    statuses: list[int] = []
    # The SDK logs tracebacks, with whatever the server sent.
    logging.getLogger("mcp").addHandler(logging.NullHandler())
    try:
        return asyncio.run(asyncio.wait_for(_search(query, domains, statuses), _TIMEOUT_S))
    except Exception as error:  # The SDK's errors are of many kinds, and come in nested groups.
        raise SearchFailed(_explain(error, statuses)) from None


async def _search(query: str, domains: list[str], statuses: list[int]) -> tuple[Hit, ...]:
    import httpx2
    import mcp
    from mcp.client.streamable_http import streamable_http_client

    async def note_status(response: Any) -> None:
        if response.request.method == "POST":
            statuses.append(response.status_code)

    url = os.environ.get(URL_VARIABLE) or _URL
    headers = {"x-api-key": _key()} if _key() else {}
    hooks = {"response": [note_status]}
    arguments = {"query": query, "numResults": _HITS, "textMaxCharacters": _EXCERPT_LENGTH}
    async with (
        httpx2.AsyncClient(headers=headers, event_hooks=hooks, timeout=_TIMEOUT_S) as http,
        mcp.Client(streamable_http_client(url, http_client=http)) as client,
    ):
        official = await client.call_tool(_TOOL, {**arguments, "includeDomains": domains})
        return _hits(official, domains) or _hits(await client.call_tool(_TOOL, arguments), domains)


def _hits(reply: Any, domains: list[str]) -> tuple[Hit, ...]:
    text = "".join(getattr(block, "text", "") for block in reply.content).strip()
    if reply.is_error:
        raise SearchFailed(text)
    if not text or text.startswith("No search results"):
        return ()
    try:
        results = [result for result in json.loads(text).get("results") or [] if result.get("url")]
        hits = [_hit(result, domains) for result in results[:_HITS]]
    except (ValueError, AttributeError, TypeError):
        raise SearchFailed(f"a reply that is not its documented JSON: {text}") from None
    return tuple(sorted(hits, key=lambda hit: not hit.is_official))


def _hit(result: dict[str, Any], domains: list[str]) -> Hit:
    return Hit(
        title=_clean(result.get("title") or "untitled", 200),
        url=_clean(result["url"], 2000),
        excerpt=_clean(result.get("text") or " ".join(result.get("highlights") or ())),
        is_official=urlsplit(result["url"]).hostname in domains,
    )


def _explain(error: BaseException, statuses: list[int]) -> str:
    while inner := getattr(error, "exceptions", None):
        error = inner[0]
    said = _clean(str(error) or type(error).__name__, 200)
    if 429 in statuses or re.search(r"error \(429\)|rate limit", said, re.IGNORECASE):
        remedy = "Wait" if _key() else f"Wait, or set {KEY_VARIABLE}"
        return f"Exa's rate limit is reached. {remedy}"
    if 401 in statuses or 403 in statuses:
        return f"Exa refuses the request. Check {KEY_VARIABLE}"
    if isinstance(error, asyncio.TimeoutError) or "Timeout" in type(error).__name__:
        return f"Exa gave no answer in {_TIMEOUT_S} s. Try later"
    if not statuses:
        return f"Exa cannot be reached ({said}). Check the network"
    answer = f"HTTP {statuses[-1]}" if statuses[-1] >= 300 else "an error"
    return f"Exa answered with {answer}: {said}"


def _key() -> str:
    return os.environ.get(KEY_VARIABLE, "").strip()


def _clean(text: str, max_length: int = _EXCERPT_LENGTH) -> str:
    """Return the text as one line without the API key, which a server's message may repeat."""
    return one_line(text.replace(_key(), "[key]") if _key() else text, max_length)
