"""`onnxd query`."""

import sys
from typing import Annotated

import typer

from onnxd.cli.common import ConfigFile, configured, stop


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
