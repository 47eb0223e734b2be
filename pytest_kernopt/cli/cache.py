"""Show or clear the cache of builds and sweeps."""

import argparse
import json

from pytest_kernopt.core import cache
from pytest_kernopt.core.text import align, format_bytes


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--clear", action="store_true", help="remove all; do so between sessions")


def run(options: argparse.Namespace) -> bool:
    limit, entries = cache.limit_bytes(), cache.entries()
    total = sum(entry.nbytes for entry in entries)
    if options.clear:
        cache.remove(entries)
    kinds = {}
    for kind in cache.KINDS:
        sizes = [entry.nbytes for entry in entries if entry.path.parent.name == kind]
        kinds[kind] = {"entries": len(sizes), "bytes": sum(sizes)}
    root = cache.cache_root()
    if options.json:
        facts = {"folder": str(root), "limit_bytes": limit, "cleared": options.clear}
        print(json.dumps(facts | {"kinds": kinds}, indent=1))
    elif options.clear:
        print(f"removed {format_bytes(total)} from {root}")
    else:
        rows = [
            [kind, f"{own['entries']:,}", format_bytes(own["bytes"])] for kind, own in kinds.items()
        ]
        print(*align([["kind", "entries", "size"], *rows]), sep="\n")
        print(f"{format_bytes(total)} of at most {format_bytes(limit)}, in {root}")
    return True
