"""`onnxd init`."""

import json
from importlib import resources
from pathlib import Path
from typing import Annotated

import typer

from onnxd.cli.common import configured, stop


def init(
    folder: Annotated[Path, typer.Argument(metavar="[DIR]", help="Default: this folder.")] = Path(),
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Default: DIR/config.toml.")
    ] = None,
) -> None:
    """Write a commented configuration, and make its folders."""
    path = config or folder / "config.toml"
    try:
        written = _write_config(path, folder)
    except OSError as error:
        stop(error)
    with configured(path) as settings:
        for _, place in settings.paths:
            place.mkdir(parents=True, exist_ok=True)
    typer.echo(f"{'Wrote' if written else 'Kept the existing'} {path}.")
    typer.echo(f"Start `onnxd run --config {path}`, and drop models into {settings.paths.inbox}.")


def _write_config(path: Path, folder: Path) -> bool:
    """Write the commented defaults, with the folders under `folder`, unless `path` exists."""
    if path.exists():
        return False
    text = resources.files("onnxd.cli").joinpath("config.toml").read_text(encoding="utf-8")
    if path.absolute().parent != folder.absolute():
        for name in ("inbox", "outbox", "state"):
            place = json.dumps(str(folder.absolute() / name), ensure_ascii=False)
            text = text.replace(f'# {name} = "{name}"', f"{name} = {place}")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return True
