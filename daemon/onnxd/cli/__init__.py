"""The commands. Each imports what it needs when it runs, so that --help is quick."""

import signal
import sys
from typing import Annotated

if sys.argv[1:2] == ["run"]:  # A SIGHUP would kill the daemon until it has set its handler.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGHUP})

import typer

from onnxd import __version__
from onnxd.cli import (
    compare,
    doctor,
    init,
    prune,
    query,
    reproduce,
    retry,
    rollback,
    run,
    serve,
    show,
    status,
    submit,
)

app = typer.Typer(
    help="Drop a model into a folder; get back the fastest artifact that gives the same answers.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"onnxd {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print onnxd's version.")
    ] = False,
) -> None:
    pass


for command in (
    *(run.run, run.reload, submit.submit, status.status, show.show, query.query, compare.compare),
    *(serve.serve, serve.pack, retry.retry, retry.cancel, rollback.rollback, prune.prune),
    *(reproduce.reproduce, doctor.doctor, init.init, run.worker),
):
    app.command()(command)
