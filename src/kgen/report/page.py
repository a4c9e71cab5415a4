"""Renders results as one HTML file that needs nothing else."""

import base64
import hashlib
import math
from collections import Counter
from pathlib import Path

import jinja2

from kgen.build.results import FORMAT, TROUBLED, spoken_rate, spoken_time
from kgen.report import groups, plots
from kgen.report.baseline import Comparison
from kgen.report.reading import Results
from kgen.tables.targets import TARGETS

_FOLDER = Path(__file__).parent
_RATIO_RANGE = (0.25, 16.0)


def render_page(results: Results, comparison: Comparison | None) -> bytes:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_FOLDER),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"time": spoken_time, "rate": spoken_rate, "ratio_percent": _ratio_percent}
    problems, script = results["problems"], (_FOLDER / "page.js").read_text(encoding="utf-8")
    details = {
        "runs": [
            [
                [run[key] for key in ("instance", "schedule", "status", "time_us")]
                for run in problem["runs"] or [problem]
            ]
            for problem in problems
        ],
        "instances": {
            instance["name"]: {key: instance[key] for key in ("registers", "spill_bytes", "compile_s", "text")}
            for instance in results["instances"]
        },
        "paragraphs": results["paragraphs"],
    }
    page = environment.get_template("page.html.j2").render(
        format=FORMAT,
        results=results,
        counts=Counter(problem["status"] for problem in problems).most_common(),
        troubled=sorted((p for p in problems if p["status"] in TROUBLED), key=lambda p: p["status"] != "failed"),
        comparison=comparison,
        plots=plots.plots(problems, TARGETS.get(results["target"])),
        width=plots.WIDTH,
        height=plots.HEIGHT,
        classes=groups.peer_classes(problems),
        families=groups.families(problems, results["instances"]),
        details=details,
        script=script,
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    return page.encode(errors="replace")


def _ratio_percent(ratio: float) -> float:
    """Where a ratio lies along its bar, on a logarithmic scale."""
    low, high = _RATIO_RANGE
    return round(100 * math.log(min(max(ratio, low), high) / low) / math.log(high / low), 1)
