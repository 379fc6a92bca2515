"""The commands that only read."""

from __future__ import annotations

import json
import math
import sys
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from onnxd.cli.common import JOB_NAME, AsJson, ConfigFile, configured, find_job, stop


def status(
    config: ConfigFile = None,
    as_json: AsJson = False,
    limit: Annotated[int, typer.Option(min=1, help="How many recent jobs to list.")] = 20,
    watch: Annotated[bool, typer.Option("--watch", help="Keep it up to date.")] = False,
) -> None:
    """List the queue, the recent jobs, regressions and what is stale."""
    from onnxd.cli.status import Status

    with configured(config) as settings:
        view = Status(settings, limit)
        view.watch(as_json) if watch else view.print(as_json)


def show(
    name: Annotated[str, JOB_NAME], config: ConfigFile = None, as_json: AsJson = False
) -> None:
    """Show one job's stages, candidates and reasons."""
    from onnxd.cli.show import print_job
    from onnxd.store import reading, reports

    with configured(config) as settings:
        job = find_job(settings, name)
        with closing(reading.open_for_reading(settings.paths.state)) as db:
            report = reports.details(db, job)
        print(json.dumps(report, indent=2)) if as_json else print_job(report)


def query(
    sql: Annotated[
        str, typer.Argument(metavar="SQL", help="One SELECT; docs/sql.md has the views.")
    ],
    config: ConfigFile = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print a list of objects.")] = False,
) -> None:
    """Ask the record a question, in read-only SQL."""
    from onnxd.cli import output
    from onnxd.store import querying

    if as_csv and as_json:
        stop("give --csv or --json, not both.")
    with configured(config) as settings:
        cursor = querying.query(settings.paths.state, sql)
        columns = [column[0] for column in cursor.description]
        if as_csv:
            output.write_csv(sys.stdout, columns, cursor)
        elif as_json:
            print(output.as_json(columns, cursor))
        else:
            output.print_rows(columns, cursor.fetchall())


def compare(
    names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[MODEL|PATH]...",
            help="MODEL, MODEL/VERSION, an ONNX file or a folder. Default: the whole outbox.",
        ),
    ] = None,
    config: ConfigFile = None,
    data: Annotated[
        Path | None,
        typer.Option(exists=True, help="Samples in any format. Default: each model's own."),
    ] = None,
    threads: Annotated[int | None, typer.Option(min=1, max=1024, help="For every model.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Use only this many samples.")] = None,
    batch_size: Annotated[int, typer.Option(min=1, help="Samples in one run.")] = 64,
    output_csv: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Write the figures here too.")
    ] = None,
    use_cpu: Annotated[bool, typer.Option("--use-cpu", help="Use no other provider.")] = False,
    latency_multiplier: Annotated[
        float, typer.Option(help="Scale latency, to estimate a slower device.")
    ] = 1,
    include_old_folders: Annotated[
        bool, typer.Option("--include-old-folders", help="Look into folders named old_* too.")
    ] = False,
) -> None:
    """Set accuracy, agreement, latency and size side by side."""
    from onnxd.cli import compare as output
    from onnxd.cli.output import spinner
    from onnxd.versions import subjects
    from onnxd.versions.compare import Comparison, Settings

    if not 0 < latency_multiplier < math.inf:
        stop("--latency-multiplier must be above 0.")
    if output_csv and not output_csv.absolute().parent.is_dir():
        stop(f"there is no folder {output_csv.parent} for --output-csv.")
    with configured(config) as settings:
        try:
            found = subjects.find(settings, names or [], include_old_folders)
        except LookupError as error:
            stop(error)
        chosen = Settings(data and data.absolute(), threads, limit, batch_size, use_cpu)
        with spinner() as tell:
            comparison = Comparison(settings, chosen, tell)
            scores = comparison.run(found)
        output.show(scores, comparison.notes, latency_multiplier)
        if output_csv:
            output.save(output_csv, scores, latency_multiplier)
    # Of a whole outbox, only some may suit the data.
    measured = {score.subject.entries[0].runnable.graph for score in scores if score.timing}
    raise typer.Exit(0 if len(measured) >= (len(found) if names else 1) else 1)
