"""`kernopt docs`, with an MCP server on loopback that has the schema and manners of Exa's."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from pytest_kernopt.core.files import read_record, write_record
from pytest_kernopt.profiling.advice import exa
from pytest_kernopt.profiling.diagnosis.diagnose import diagnose_all
from pytest_kernopt.profiling.ncu.report import read_report
from pytest_kernopt.runs.history.records import Evaluation
from pytest_kernopt.runs.history.web_log import search_web

pytest.importorskip("mcp", reason="needs the web extra, and so Python 3.11")

KEY = "secret-key-123"
TOOL = "web_search_advanced_exa"
SCHEMA = {
    "type": "object",
    "required": ["query"],
    "additionalProperties": False,
    "properties": {
        "query": {"type": "string"},
        "numResults": {"type": "number"},
        "includeDomains": {"type": "array", "items": {"type": "string"}},
        "textMaxCharacters": {"type": "number"},
    },
}
PAGES = [
    {"url": "https://blog.example/post", "title": "A blog", "text": "Folklore."},
    {"url": "https://triton-lang.org/page", "title": "Official\x1b[2J", "text": "Two\nlines."},
]


class Exa(BaseHTTPRequestHandler):
    """The query says how to misbehave."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        method, parameters = request["method"], request.get("params", {})
        if "id" not in request:
            return self.reply(202)
        answer = {"jsonrpc": "2.0", "id": request["id"]}
        if method == "initialize":
            info = {"name": "exa", "version": "1"}
            result = {"protocolVersion": "2025-11-25", "capabilities": {}, "serverInfo": info}
        elif method == "tools/list":
            result = {"tools": [{"name": TOOL, "inputSchema": SCHEMA}]}
        elif method != "tools/call":
            return self.reply(200, answer | {"error": {"code": -32601, "message": "unknown"}})
        elif (query := parameters["arguments"]["query"]).endswith(("429", "401", "500")):
            error = {"code": -32000, "message": f"no, {self.headers['x-api-key']}"}
            return self.reply(int(query[-3:]), answer | {"id": None, "error": error})
        else:
            result = self.search(parameters["name"], parameters["arguments"])
        return self.reply(200, answer | {"result": result})

    def search(self, name, arguments):
        self.server.calls.append((arguments, self.headers["x-api-key"]))
        query, domains = arguments["query"], arguments.get("includeDomains", [""])
        pages = [page for page in PAGES if any(each in page["url"] for each in domains)]
        is_valid = name == TOOL and arguments.keys() <= SCHEMA["properties"].keys()
        is_error = not is_valid or query.endswith("upstream")
        text = json.dumps({"results": pages} if pages and "empty" not in query else {})
        if is_error or query.endswith("garbled"):
            text = f"<html>bad key {self.headers['x-api-key']}"
        return {"content": [{"type": "text", "text": text}], "isError": is_error}

    def reply(self, status, body=None):
        data = json.dumps(body).encode() if body else b""
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *arguments):
        pass


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Exa) as server:
        server.calls = []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv(exa.URL_VARIABLE, f"http://127.0.0.1:{server.server_port}/mcp")
        monkeypatch.setenv(exa.KEY_VARIABLE, KEY)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server.calls
        server.shutdown()


def test_official_pages_are_asked_for_first(calls):
    (hit,) = exa.search("num_warps", "triton")
    assert hit == exa.Hit("Official [2J", "https://triton-lang.org/page", "Two lines.", True)
    assert [(arguments["includeDomains"], key) for arguments, key in calls] == [
        (["triton-lang.org"], KEY)
    ]


def test_the_rest_of_the_web_is_asked_if_they_have_nothing(calls, monkeypatch):
    monkeypatch.delenv(exa.KEY_VARIABLE)
    assert [hit.is_official for hit in exa.search("occupancy", "cuda")] == [False, False]
    assert [("includeDomains" in arguments, key) for arguments, key in calls] == [
        (True, None),
        (False, None),
    ]
    assert exa.search("empty", "cuda") == ()


@pytest.mark.parametrize(
    ("query", "words"),
    [
        ("429", "rate limit is reached"),
        ("401", "Check EXA_API_KEY"),
        ("500", "HTTP 500"),
        ("upstream", "an error: <html>bad key [key]"),
        ("garbled", "not its documented JSON"),
    ],
)
def test_a_failure_is_one_line_with_no_key_and_takes_no_turn(tmp_path, query, words):
    assert words in search_web(query, "triton", tmp_path).message
    assert KEY not in (tmp_path / "web_searches.json").read_text()
    assert search_web("next", "triton", tmp_path).number == 1


def test_searches_side_by_side_stop_at_ten(tmp_path, calls):
    with ThreadPoolExecutor(4) as pool:
        searches = list(pool.map(lambda n: search_web(f"q{n}", "triton", tmp_path), range(13)))
    assert sorted(each.number or 0 for each in searches) == [0, 0, 0, *range(1, 11)]
    assert len(calls) == 10


def test_with_no_network_the_local_results_remain(project, monkeypatch):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        monkeypatch.setenv(exa.URL_VARIABLE, f"http://127.0.0.1:{not_listening.getsockname()[1]}")
        result = project.kernopt("docs", "--web", "bank", "conflicts")
    assert (result.ret, result.errlines) == (0, [])
    result.stdout.fnmatch_lines(["# Pad or swizzle*", "NO WEB SEARCH: Exa cannot be reached*"])


def test_a_runs_findings_make_the_queries_and_each_iteration_has_ten(project, calls):
    project.doubling().run("--kernel=double.py")
    (run,) = project.runs()
    project.kernopt("docs", "--run-dir", run).stderr.fnmatch_lines(["*has no profile*--ncu*"])
    launches = read_report(Path(__file__).parents[1] / "data/planted_triton.csv")
    profile = tuple(diagnose_all([each for each in launches if "local_memory" in each.name]))
    path = run / "iter_v0/benchmark_result.json"
    evaluation = read_record(path, Evaluation)
    write_record(path, evaluation.replace(backend="triton", profile=profile))

    project.kernopt("docs", "--run-dir", run).stdout.fnmatch_lines(["?triton/num_warps?"])
    assert "cuda/" not in project.kernopt("docs", "coalescing").stdout.str()
    assert not calls
    project.kernopt("docs", "--run-dir", run, "--web").stdout.fnmatch_lines(
        ["web search 1 of 10, logged in *iter_v0/web_searches.json:", "  https://triton-lang.org/*"]
    )
    assert calls[0][0]["query"] == "triton kernel local memory: Set num_warps"
    for number in range(9):
        search_web(f"more {number}", "triton", run / "iter_v0")
    eleventh = project.kernopt("docs", "--web", "num_stages")  # It finds the run by itself.
    assert (eleventh.ret, len(calls)) == (4, 10)
    eleventh.stdout.fnmatch_lines(["# Set num_stages", "*Settle on the best*the next iteration*"])
    logged = project.json(run / "iter_v0/web_searches.json")["searches"]
    assert logged[0]["hits"][0]["url"] == "https://triton-lang.org/page"

    project.write("double.py", "def custom_kernel(data): return 2 * data")
    project.run("--kernel=double.py")
    printed = project.kernopt("docs", "--web", "--json", "triton", "num_stages").stdout.str()
    assert json.loads(printed)["results"][0]["web"]["number"] == 1
