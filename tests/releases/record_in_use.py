"""Record a site that a release has been serving, for `e2e/test_upgrades.py` to upgrade.

    PYTHONPATH=tests python tests/releases/record_in_use.py NAME DAEMON

DAEMON is the `daemon` folder of that release's source. It writes NAME-in-use.tar.xz.
"""

import os
import subprocess
import sys
import tarfile
from pathlib import Path

from models import confident_samples, perceptron
from releases.record import HERE, RECORDED_AT
from sites import Site, normal

TABLE = "\n".join(",".join(map(str, row)) for row in normal(30, 4))


def write_site(site):
    """Each drop but "held" has a file that some release takes, and another leaves alone."""
    small = [perceptron(seed, width=4, hidden=4) for seed in (0, 5)]
    for run in ("rolled", "late", "held"):
        for epoch, model in enumerate(small, 1):
            site.put(f"{run}/epoch-{epoch}.onnx", model)
    site.put("rolled/samples.csv", TABLE)
    site.put("rolled/wandb_config.json", "{}")
    site.put("held/onnxd.toml", 'on_regression = "hold"')
    site.put("held/samples.npz", confident_samples(small[0], 60, width=4))
    for name in ("loose", "other"):
        site.put(f"{name}.onnx", small[0])
        site.put(f"{name}.csv", TABLE)
    site.run_once()
    site.put("late/Samples.csv", TABLE)
    site.run_once()
    for run in ("rolled", "late"):
        site.command("rollback", run)
    assert [site.served(run) for run in ("rolled", "late", "held")] == ["epoch-1.onnx"] * 3


def record(name, daemon):
    os.environ["PYTHONPATH"] = daemon
    site = Site(Path(RECORDED_AT))
    write_site(site)
    assert site.manifest("loose")["versions"]["onnxd"] == name
    for log in site.state.glob("jobs/*/logs/*"):
        log.unlink()
    with tarfile.open(HERE / f"{name}-in-use.tar.xz", "w:xz") as archive:
        archive.add(site.root, ".")


if __name__ == "__main__":
    if sys.argv[1] == "--inside":
        record(*sys.argv[2:])
    else:  # With a host name and a folder of its own, so that nothing of this machine is stored.
        enter = 'hostname example && mount -t tmpfs tmpfs /var/lib && exec "$@"'
        inside = [sys.executable, __file__, "--inside", sys.argv[1], Path(sys.argv[2]).resolve()]
        subprocess.run(["unshare", "-Urmu", "sh", "-c", enter, "sh", *inside], check=True)
