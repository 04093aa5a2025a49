"""Running the search for the command line, and showing what it has found."""

import argparse
import contextlib
import json
import logging
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from shardfn._dtensor_core.host.units import amount
from shardfn._dtensor_core.runtime import progress
from shardfn.errors import ShardingError
from shardfn.integrations.transformers.planning.model import Model, first_sentence
from shardfn.integrations.transformers.planning.parallelism import Job
from shardfn.integrations.transformers.planning.search import FINALISTS, Finding, Report, Search
from shardfn.integrations.transformers.planning.step import lines_for
from shardfn.nn import transformers_support

_MOST_IN_A_STEP = 1 << 26  # tokens: a trace works out each one's position, in real memory


@contextlib.contextmanager
def _no_library_logs() -> Iterator[None]:
    """What `transformers` and its imports say of kernels, tokens and retries is about a model that is to run."""
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(logging.NOTSET)


@contextlib.contextmanager
def _progress_bar() -> Iterator[Report]:
    """On a terminal only. It counts the trace, the finalists and one full plan, and grows if there is more to do."""
    columns = BarColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    bar = Progress(*columns, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty())
    task, begun = bar.add_task("Reading the config", total=FINALISTS + 2), list[str]()

    def report(work: str) -> None:
        bar.update(task, description=work, completed=len(begun), total=max(FINALISTS + 2, len(begun) + 1))
        begun.append(work)

    with progress.hidden(), bar if not bar.disable else contextlib.nullcontext():
        yield report


def _row(search: Search, finding: Finding) -> dict[str, Any]:
    job = search.job
    rate = job.hardware.flop_rate(job.matmul_dtype)
    return {
        "mesh": finding.way.shape,
        "seconds": finding.seconds,
        "tokens_per_second": job.batch * job.tokens / finding.seconds,
        "share_of_peak_flops": job.batch * search.profile.flops / (finding.seconds * job.devices * rate),
        "peak_bytes": finding.peak_bytes,
        "microbatches": finding.microbatches,
        "planned_in_full": finding.plan is not None,
        "warnings": list(finding.warnings),
        "lines": lines_for(job, finding.way),
    }


def _data(search: Search, findings: Sequence[Finding]) -> dict[str, Any]:
    job = search.job
    return {
        "model": job.model.name,
        "parameters": search.profile.parameters,
        "devices": job.devices,
        "hardware": job.hardware_name,
        "batch": job.batch,
        "tokens": job.tokens,
        "dtype": str(job.dtype).removeprefix("torch."),
        "memory_limit": round(search.limit) if job.hardware.memory else None,
        "candidates": search.considered,
        "ruled_out_by_bounds": search.pruned,
        "meshes": [_row(search, finding) for finding in findings],
    }


def _table(rows: Sequence[dict[str, Any]]) -> Table:
    table = Table(box=box.MARKDOWN, show_edge=False, pad_edge=False)
    table.add_column("mesh")
    for heading in ("step", "tokens/s", "of peak FLOPs", "memory", "microbatches"):
        table.add_column(heading, justify="right")
    for row in rows:
        seconds, mark = row["seconds"], "" if row["planned_in_full"] else "~"
        figures = (
            f"{seconds:,.2f} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms",
            f"{row['tokens_per_second']:,.0f}",
            f"{row['share_of_peak_flops']:.0%}",
            amount(row["peak_bytes"]),
        )
        mesh = " ".join(f"{axis}={size}" for axis, size in row["mesh"].items())
        table.add_row(mesh, *(mark + figure for figure in figures), str(row["microbatches"]))
    return table


def _show(search: Search, data: dict[str, Any]) -> None:
    job, rows = search.job, data["meshes"]
    print(
        f"{job.model.name}: {data['parameters']:,} parameters on {job.devices} x {job.hardware_name}, "
        f"{job.batch} x {job.tokens} tokens a step\n"
    )
    Console(width=120, color_system=None, force_jupyter=False).print(_table(rows))
    within = f", within {amount(search.limit)} a device" if job.hardware.memory else ""
    considered = f"{search.considered} candidate{'s' * (search.considered > 1)}"
    print(f"\nOf {considered}, bounds rule out {search.pruned}. Times are modelled.")
    print(f"A row without ~ is a plan of the whole model{within}.")
    if not all(row["planned_in_full"] for row in rows):
        shallow, deeper = search.depths[0], search.depths[-1]
        print(f"With ~, the time is extrapolated from {shallow} and {deeper} layers, and the memory is an estimate.")
    if search.profile.experts and job.autocasts:
        print("Autocast leaves the experts' matmuls in float32. With --dtype bfloat16 they are several times as fast.")
    for warning in rows[0]["warnings"]:
        print(f"Warning: {warning}")
    print(f"\nTo run the first:\n\n{rows[0]['lines']}", end="")


def _write_page(best: Finding, path: Path) -> None:
    assert best.plan
    try:
        best.plan.to_html(path)
    except OSError as error:
        raise ShardingError(f"{str(path)!r} can't be written ({error.strerror}): give --html another file.") from None
    print(f"The plan's page is in {path}.", file=sys.stderr)


def _searched(job: Job, report: Report) -> tuple[Search, list[Finding]]:
    if job.batch * job.tokens > _MOST_IN_A_STEP:
        raise ShardingError(
            f"{job.batch} sequences of {job.tokens} tokens are too many to trace as one step: "
            f"use --batch {_MOST_IN_A_STEP // job.tokens} or fewer."
        )
    if job.dtype == torch.bfloat16 and not job.hardware.has_bfloat16:
        raise ShardingError(f"a {job.hardware_name} only emulates bfloat16, which is slow: use --dtype float32.")
    if (most := job.model.most_tokens) and job.tokens > most:
        raise ShardingError(f"{job.model.name!r} has a table of {most} positions: use --tokens {most} or fewer.")
    try:
        search = Search(job, report)
    except Exception as error:  # the model's own code runs here for the first time, and may raise anything
        raise ShardingError(
            f"a step of {job.model.name!r} can't be planned ({first_sentence(error)}): check its config, "
            "or write its step yourself and pass that to shardfn.search_meshes."
        ) from None
    return search, search.run()


def plan(options: argparse.Namespace) -> None:
    """Print the best meshes for the job on the command line, and write the page of the first."""
    if problem := transformers_support.mismatch():
        raise ShardingError(problem.replace(". Run", ": run"))
    with _no_library_logs(), _progress_bar() as report:
        model, dtype = Model(options.model), getattr(torch, options.dtype)
        job = Job(model, options.devices, options.hardware, options.batch, options.tokens, dtype)
        search, findings = _searched(job, report)
    data = _data(search, findings)
    if options.json:
        print(json.dumps(data, indent=2))
    else:
        _show(search, data)
    if options.html:
        _write_page(findings[0], options.html)
