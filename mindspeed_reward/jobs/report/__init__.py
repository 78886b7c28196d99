"""The report: one HTML page with no script and nothing to fetch."""

import os
from collections.abc import Iterable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from mindspeed_reward.errors import RefusedError
from mindspeed_reward.jobs.audit import tables as audit_tables
from mindspeed_reward.jobs.audit.job import Audit
from mindspeed_reward.jobs.evaluate.cases import Scored
from mindspeed_reward.jobs.evaluate.evaluation import Evaluation
from mindspeed_reward.jobs.evaluate.tables import Figures, change_line, change_tables, headline, number, tables
from mindspeed_reward.jobs.report import charts, plots
from mindspeed_reward.rows.drafts import whole_file


def check_report_path(path: Path, *inputs: str | Path | None) -> None:
    """Refuse now what would only show after all the scoring."""
    folder = path.resolve().parent
    if path.exists() and not path.is_file():
        raise RefusedError(f"--report {path} is not a plain file. Name one, such as report.html.")
    if path.exists() and any(name and os.path.exists(name) and path.samefile(name) for name in inputs):
        raise RefusedError(f"--report {path} is an input, which is never overwritten. Choose another name.")
    if not folder.is_dir():
        raise RefusedError(f"the report's folder {folder} does not exist. Create it, or choose another --report.")
    if not os.access(folder, os.W_OK | os.X_OK) or (path.exists() and not os.access(path, os.W_OK)):
        raise RefusedError(f"there is no permission to write {path}. Choose another --report.")


def write_report(path: Path, groups: Iterable[Sequence[Scored]], *, title: str) -> None:
    with closing(Evaluation()) as evaluation:
        for group in groups:
            evaluation.add_group(group)
        write_page(path, evaluation, evaluation.summary(), title)


def write_page(path: Path, evaluation: Evaluation, summary: Figures, title: str) -> None:
    _render(
        path,
        "page.html",
        kind="Reward report",
        title=title,
        headline=f"{headline(summary)}. {change_line(summary)}" if "changes" in summary else headline(summary),
        alarms=summary["alarms"],
        tables=[*tables(summary), *change_tables(summary)],
        evaluation=evaluation,
        frame=charts,
        step_charts=plots.step_charts(summary),
        ranking_charts=plots.ranking_charts(evaluation, summary),
        distribution_charts=plots.distribution_charts(evaluation, summary),
    )


def write_audit_page(path: Path, audit: Audit, title: str) -> None:
    summary = audit.summary()
    _render(
        path,
        "audit.html",
        kind="Reward audit",
        title=title,
        headline=audit_tables.headline(summary),
        tables=audit_tables.tables(summary),
        notes=audit_tables.gate_notes(summary),
        probes=list(zip(audit.probes, summary["probes"], strict=True)),
    )


def _render(path: Path, template: str, **values: Any) -> None:
    environment = Environment(
        loader=PackageLoader(__name__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["number"] = number
    with whole_file(path) as file:
        file.write(environment.get_template(template).render(values).lstrip().encode(errors="backslashreplace"))
