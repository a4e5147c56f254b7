"""Tables for the terminal, and result files."""

import json
import os
import platform
import re
import subprocess
import sys
from datetime import date
from pathlib import Path

import psutil

RESULTS = Path(__file__).resolve().parents[1] / "results"


def percentile(values, share):
    return sorted(values)[min(len(values) - 1, int(len(values) * share))]


def _shown(value):
    if not isinstance(value, float):
        return f"{value:,}" if type(value) is int else str(value)
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def table(rows):
    """Print `{row: {column: value}}` as Markdown."""
    columns = list(dict.fromkeys(column for row in rows.values() for column in row))
    lines = [["", *columns]]
    lines += [[name, *(_shown(row.get(c, "")) for c in columns)] for name, row in rows.items()]
    widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    for line in lines:
        print("|", " | ".join(map(str.ljust, line, widths)), "|")
    print(flush=True)


def target(name, value, *, at_most=None, at_least=None):
    """Print whether a figure meets its target, and return that for the result file."""
    met = value <= at_most if at_least is None else value >= at_least
    bound = f"at most {at_most}" if at_least is None else f"at least {at_least}"
    print(f"{'met' if met else 'MISSED'}: {name} is {_shown(value)}; the target is {bound}")
    return {"name": name, "value": value, "target": bound, "met": met}


def save(name, results):
    """Write `results/NAME.json`, with the machine and the commit that gave the figures."""
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    git = ["git", "-C", RESULTS.parent, "rev-parse", "--short", "HEAD"]
    document = {
        "command": " ".join(["python", "-m", f"benchmarks.{name}", *sys.argv[1:]]),
        "date": date.today().isoformat(),
        "commit": subprocess.run(git, capture_output=True, text=True).stdout.strip(),
        "machine": {
            "processor": model[1] if model else platform.machine(),
            "cores": os.cpu_count(),
            "memory_gib": round(psutil.virtual_memory().total / 2**30),
            "python": platform.python_version(),
        },
        "results": json.loads(json.dumps(results), parse_float=lambda x: float(f"{float(x):.4g}")),
    }
    RESULTS.mkdir(exist_ok=True)
    (RESULTS / f"{name}.json").write_text(json.dumps(document, indent=2, ensure_ascii=False) + "\n")
