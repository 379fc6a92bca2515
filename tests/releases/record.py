"""Record what the installed onnxd stores and offers, for `e2e/test_releases.py` to hold it to.

    PYTHONPATH=tests python tests/releases/record.py NAME

It writes NAME.tar.xz, a site, and NAME.txt, every name that a user's program may rely on.
"""

import inspect
import json
import runpy
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import onnx
import typer.main

import onnxd
from models import confident_samples, perceptron
from onnxd.cli import app
from onnxd.config import Config
from sites import Site

HERE = Path(__file__).resolve().parent
# The database holds full paths, which a test replaces with its own.
RECORDED_AT = "/var/lib/onnxd"
TABLES = '[providers.cpu]\n[hook]\ncommand = ["sh", "-c", "cat > event.json"]'


def write_site(site):
    """Versions 1 and 2 of "net" as jobs 2 and 3, a failed job 1, and version 3 queued as job 4."""
    site.configure(more=TABLES)
    (site.inbox / "broken.onnx").write_text("no model")
    (site.inbox / "net").mkdir()
    np.savez(site.inbox / "net/samples.npz", **confident_samples(perceptron(), 40))
    for epoch in (1, 2, 3):
        model = perceptron()
        last = model.graph.initializer[-1]
        last.raw_data = (onnx.numpy_helper.to_array(last) * epoch).tobytes()
        onnx.save(model, site.inbox / f"net/epoch-{epoch}.onnx")
        if epoch == 2:
            site.run_once()
    (site.root / "run").mkdir()
    (site.inbox / "net/epoch-3.onnx").rename(site.root / "run/net.onnx")
    np.savez(site.root / "run/net.npz", **confident_samples(perceptron(), 40))
    site.command("submit", "run/net.onnx")


def keys(value, path):
    if isinstance(value, dict):
        for key, item in value.items():
            yield f"{path}.{key}"
            yield from keys(item, f"{path}.{key}")
    elif isinstance(value, list):
        for item in value:
            yield from keys(item, f"{path}[]")


def parameters(name, function):
    for index, parameter in enumerate(inspect.signature(function).parameters.values()):
        position = "" if parameter.kind is parameter.KEYWORD_ONLY else f"{index} "
        yield f"function {name}: {position}{parameter.name}"


def interface(site):
    """The names in the commands, the configuration, the views, and the newest version of "net"."""
    for name, command in typer.main.get_command(app).commands.items():
        yield from (f"command {name} {word}" for option in command.params for word in option.opts)
    for table, schema in Config.model_json_schema()["$defs"].items():
        for key, field in schema["properties"].items():
            default = "" if "$ref" in field else f" = {json.dumps(field.get('default'))}"
            yield f"configuration {table.lower()}.{key}{default}"
    yield from (f"configuration {key}" for key in Config.model_fields)
    for view in site.rows("SELECT name FROM sqlite_master WHERE type = 'view'"):
        for column in site.rows("SELECT cid, name FROM pragma_table_info(?)", view["name"]):
            yield f"view {view['name']}: {column['cid']} {column['name']}"
    manifest = site.manifest("net")
    files = manifest.pop("files")
    yield from (f"file {name}" for name in files if not name.startswith("onnxd_runtime/"))
    manifest["source"]["files"] = {}
    for artifact in manifest["artifacts"].values():
        artifact["proven"] = {}
    yield from keys(manifest, "manifest")
    yield from keys(json.loads((site.root / "event.json").read_text()), "hook")
    for words in (["status"], ["show", "broken"], ["show", f"net/{manifest['version']}"]):
        yield from keys(json.loads(site.command(*words, "--json").stdout), words[0])
    run = runpy.run_path(str(site.version("net") / "run.py"))
    model = run["load"]("cpu")
    yield from (f"model.{name}" for name in dir(model) if not name.startswith("_"))
    functions = {"onnxd.load": onnxd.load, "run.load": run["load"]}
    for name, function in (functions | {"model.run": model.run}).items():
        yield from parameters(name, function)


def record(name):
    site = Site(Path(RECORDED_AT))
    write_site(site)
    (HERE / f"{name}.txt").write_text("".join(f"{line}\n" for line in sorted(set(interface(site)))))
    for log in site.state.glob("jobs/*/logs/*.log"):
        log.write_text("")  # A traceback holds this machine's paths.
    with tarfile.open(HERE / f"{name}.tar.xz", "w:xz") as archive:
        archive.add(site.root, ".")


if __name__ == "__main__":
    if sys.argv[1] == "--inside":
        record(sys.argv[2])
    else:  # With a host name and a folder of its own, so that nothing of this machine is stored.
        enter = 'hostname example && mount -t tmpfs tmpfs /var/lib && exec "$@"'
        inside = [sys.executable, __file__, "--inside", sys.argv[1]]
        subprocess.run(["unshare", "-Urmu", "sh", "-c", enter, "sh", *inside], check=True)
