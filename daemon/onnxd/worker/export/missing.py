"""Learn what the source answers when an input holds NaN, so that int8 can be held to the same."""

import numpy as np

from onnxd.worker.reference.probes import Probe, Run
from onnxd.worker.values import Values, nan_rows

_TRIALS = 3


def _floats(arrays: Values, rows: int) -> list[str]:
    fitting = (n for n, own in arrays.items() if getattr(own, "shape", ())[:1] == (rows,))
    return [name for name in fitting if arrays[name].dtype.kind == "f" and arrays[name].size]


def probe_missing(probe: Probe, run: Run) -> tuple[list[Probe], dict[str, list[str]]]:
    """Probes with NaN in every other row; and by input, the outputs that it always reaches."""
    rng, probes, reaches = np.random.default_rng(0), [], {}
    rows = next((len(own) for own in probe.feeds.values() if getattr(own, "ndim", 0)), 0)
    holed = np.arange(rows) % 2 == 0
    for name in (n for n in _floats(probe.feeds, rows) if np.isfinite(probe.feeds[n]).all()):
        own = []
        for _ in range(_TRIALS):
            flat = probe.feeds[name].reshape(rows, -1).copy()
            flat[holed, rng.integers(flat.shape[1], size=holed.sum())] = np.nan
            feeds = probe.feeds | {name: flat.reshape(probe.feeds[name].shape)}
            try:
                outputs = run(feeds)
            except Exception:  # It refuses such rows.
                break
            own.append(Probe(feeds, {n: nan_rows(outputs[n]) for n in _floats(outputs, rows)}))
        always = (n for n in (own[0].expected if own else ()))
        reaches[name] = [n for n in always if all(p.expected[n][holed].all() for p in own)]
        probes += [probe for probe in own if any(map(np.any, probe.expected.values()))]
    return probes, {name: outputs for name, outputs in reaches.items() if outputs}
