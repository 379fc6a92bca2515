"""`onnxd serve` and `onnxd pack`. Both read only the outbox."""

import os
from pathlib import Path
from typing import Annotated

import typer

from onnxd.cli.common import ConfigFile, configured, say, stop


def serve(
    host: Annotated[
        str, typer.Option(envvar="ONNXD_HOST", help="Any but loopback needs ONNXD_API_KEY.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(envvar="ONNXD_PORT", min=0, max=65_535)] = 8000,
    config: ConfigFile = None,
) -> None:
    """Serve the outbox's models over HTTP, and follow each one's `latest`."""
    from onnxd.config.schema import is_loopback
    from onnxd.service import logs

    api_key = os.environ.get("ONNXD_API_KEY", "").strip()
    if not api_key and not is_loopback(host):
        stop(f'"{host}" is not loopback, so set ONNXD_API_KEY to a key that clients must send.')
    try:
        from onnxd.server import process
    except ModuleNotFoundError as error:
        stop(f'{error.name} is missing: install onnxd\'s "serve" extra.')
    with configured(config) as settings:
        logs.configure_logs()
        process.serve(settings, host, port, api_key)


def pack(
    model: Annotated[str, typer.Argument(metavar="MODEL[/VERSION]")],
    destination: Annotated[Path, typer.Argument(metavar="DEST", help="A new or empty folder.")],
    provider: Annotated[
        str | None, typer.Option(metavar="NAME", help='Default: the fastest. Or "portable".')
    ] = None,
    config: ConfigFile = None,
) -> None:
    """Copy just what one artifact needs, for an image or another machine."""
    from onnxd.outbox import packing

    with configured(config) as settings:
        try:
            packed = packing.pack(settings.paths.outbox, model, destination, provider)
        except packing.PackError as error:
            stop(error, 1)
    (name,), megabytes = packed.artifacts, packing.size_of(destination) / 1e6
    say(f"Packed {name} of {packed.model}/{packed.version} into {destination}: {megabytes:.1f} MB.")
    if needs := packing.hardware_needs(packed.artifacts[name].session):
        say(f"It needs {needs}. For any processor, use --provider portable.")
