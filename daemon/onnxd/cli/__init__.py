"""The commands. Each imports what it needs when it runs, so that --help is quick."""

import typer

from onnxd.cli import asking, operating, running

app = typer.Typer(
    help="Drop a model into a folder; get back the fastest artifact that gives the same answers.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    *(running.run, operating.submit),
    *(asking.status, asking.show, asking.query, asking.compare),
    *(operating.retry, operating.cancel, operating.rollback, operating.prune),
    *(running.reproduce, running.doctor, running.init, running.worker),
):
    app.command()(command)
