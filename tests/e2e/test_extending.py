"""The manual's four examples, applied to a copy of the source."""

import re
import shutil

import numpy as np
import onnx

from models import parse, run
from sites import ROOT, assert_close, normal

EXAMPLE = r"`(\S+\.py)`, (at the end|as a row|a new file):\n\n```python\n(.*?)```"
MODEL = parse(
    """(float[n, 8] x) => (float[n, 1] price) <float two = {2}> {
    squares = Pow(x, two)  price = MatMul(squares, w) }""",
    w=normal(8, 1),
)


def test_a_job_uses_a_new_metric_task_recipe_and_provider(site, monkeypatch):
    source = shutil.copytree(ROOT / "daemon/onnxd", site.root / "source/onnxd")
    for name, how, code in re.findall(EXAMPLE, (ROOT / "docs/extending.md").read_text(), re.S):
        if how == "as a row":
            # No wheel has that provider, so the CPU stands in for it.
            row = code.strip().replace("DnnlExecutionProvider", "CPUExecutionProvider")
            before, opening, after = re.split(
                r"(?m)(^_ROWS = \(|^PROVIDERS = \{)", (source / name).read_text()
            )
            (source / name).write_text(f"{before}{opening}{row},{after}")
        else:
            with (source / name).open("a") as file:
                file.write(code)
    monkeypatch.setenv("PYTHONPATH", str(source.parent), prepend=":")
    site.configure(effort="standard", more='keep = "passed"\n[providers.dnnl]')
    onnx.save(MODEL, site.inbox / "net.onnx")
    np.savez(site.inbox / "net.npz", x=normal(20, 8))
    (site.inbox / "net.toml").write_text("[accuracy]\nmax_peak_error = 0.25")
    assert site.run_once().returncode == 0, site.rows("SELECT * FROM failures")

    assert site.rows("SELECT task FROM jobs") == [{"task": "price"}]
    (row,) = site.rows("SELECT * FROM metrics WHERE variant = 'squared' AND metric = 'peak_error'")
    assert (row["provider"], row["bound"], row["passed"]) == ("dnnl", 0.25, 1)
    assert "peak error" in site.command("show", "net").stdout
    assert "Speed against peak error" in (site.version("net") / "report.html").read_text()
    x = normal(3, 8)
    assert_close(np.array(site.load("net").predict(x.tolist())), run(MODEL, x=x)[0].ravel())
