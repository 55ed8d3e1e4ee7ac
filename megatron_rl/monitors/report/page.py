"""Puts runs' metrics, a sample of rollouts, the page's script and Plotly into one file."""

import importlib.util
import json
import re
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from megatron_rl.config.yaml_text import read_yaml
from megatron_rl.monitors.report.episodes import evenly, sample_rollouts
from megatron_rl.monitors.statistics import SECTIONS
from megatron_rl.store.records import read_metrics, write_whole
from rl_base.runtime.errors import InputError

_MOST_POINTS = 1000


def write_report(run: Path, others: Sequence[Path] = ()) -> Path:
    folders = [run, *others]
    for folder in folders:
        missing = [folder / name for name in ("metrics.jsonl", "config.yaml") if not (folder / name).is_file()]
        if len(missing) == 2:
            raise InputError(f"{folder} is no run's folder: it needs a metrics.jsonl and a config.yaml")
        if missing:
            raise InputError(f"{missing[0]} is missing, and the report needs it")
    names = [folder.resolve().name for folder in folders]
    names = names if len(set(names)) == len(names) else [str(folder) for folder in folders]
    config = read_yaml(run / "config.yaml")[0]
    if not isinstance(config, dict) or "model" not in config:
        raise InputError(f"{run / 'config.yaml'} is not a run's config: it names no model")
    data = {
        "runs": [_describe_run(folder, name) for folder, name in zip(folders, names, strict=True)],
        "sections": SECTIONS,
        "model": config["model"],
        "config": (run / "config.yaml").read_text(encoding="utf-8", errors="replace"),
        "rollouts": sample_rollouts(run, config),
    }
    own = resources.files("megatron_rl.monitors.report")
    parts = {
        "STYLE": (own / "page.css").read_text(encoding="utf-8"),
        "SCRIPT": "\n".join((own / name).read_text(encoding="utf-8") for name in ("charts.js", "browser.js")),
        "PLOTLY": _plotly(),
        # With no "<" in it, nothing that a model wrote can close the element or open another.
        "DATA": json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
    }
    page = re.sub(r"@(STYLE|SCRIPT|PLOTLY|DATA)@", lambda it: parts[it[1]], (own / "page.html").read_text("utf-8"))
    write_whole(run / "report.html", page)
    return run / "report.html"


def _describe_run(folder: Path, name: str) -> dict[str, Any]:
    rows = read_metrics(folder)
    shown = evenly(rows, _MOST_POINTS)
    series = {}
    for metric in dict.fromkeys(metric for row in rows for metric in row if metric != "step"):
        # Evaluations are few and fall between the sampled steps, so they are thinned on their own.
        source = evenly([row for row in rows if metric in row], _MOST_POINTS) if metric.startswith("eval/") else shown
        if points := [(row["step"], float(f"{row[metric]:.5g}")) for row in source if row.get(metric) is not None]:
            series[metric] = list(zip(*points, strict=True))
    totals = {key: sum(row.get(key) or 0 for row in rows) for key in series if key.startswith(("time/", "tokens/"))}
    last_step = rows[-1]["step"] if rows else 0
    return {"name": name, "steps": last_step, "sampled": len(shown) < len(rows), "series": series, "totals": totals}


def _plotly() -> str:
    """The package is installed for this file alone, and need not be imported."""
    found = importlib.util.find_spec("plotly")
    assert found and found.origin
    return (Path(found.origin).parent / "package_data" / "plotly.min.js").read_text(encoding="utf-8")
