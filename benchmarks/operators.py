"""Drop ONNX's own operator tests, with no samples, and check each published artifact against them.

Only the tests that ONNX Runtime itself passes are dropped.
"""

import argparse
import re
import warnings
from contextlib import ExitStack

import numpy as np
import onnx
import onnxruntime as ort
from onnx.backend.test.loader import load_model_tests

import onnxd
from harness import scratch_site

CONFIG = '[providers.cpu]\n[model]\neffort = "quick"\nthreads = 1'


def as_arrays(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    if isinstance(value, list):
        return [as_arrays(item) for item in value]
    return None if value is None else np.asarray(value)


def same(actual, expected, case):
    if expected is None or isinstance(expected, list):
        pairs = zip(actual or (), expected or (), strict=True)
        return all(same(a, e, case) for a, e in pairs)
    if actual.shape != expected.shape or expected.dtype.kind in "OUiub":
        return np.array_equal(actual, expected)
    return np.allclose(
        actual.astype(float), expected.astype(float), case.rtol, case.atol, equal_nan=True
    )


def passes(case, run):
    names = [value.name for value in case.model.graph.input]
    try:
        for inputs, expected in case.data_sets:
            outputs = run(dict(zip(names, map(as_arrays, inputs), strict=True)))
            if not all(same(a, as_arrays(e), case) for a, e in zip(outputs, expected, strict=True)):
                return False
    except Exception:
        return False
    return True


def on_the_runtime(case):
    def run(feeds):
        options = ort.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        providers = ["CPUExecutionProvider"]
        model = case.model.SerializeToString()
        session = ort.InferenceSession(model, options, providers, enable_fallback=False)
        return session.run(None, feeds)

    return run


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="only tests whose names match")
    parser.add_argument("--daemons", type=int, default=2)
    arguments = parser.parse_args()
    with warnings.catch_warnings(action="ignore"):
        all_cases = [
            case
            for case in load_model_tests(kind="node")
            if re.search(arguments.pattern, case.name)
        ]
    cases = [case for case in all_cases if passes(case, on_the_runtime(case))]
    print(f"ONNX Runtime passes {len(cases)} of {len(all_cases)} tests.", flush=True)
    published = wrong = 0
    with ExitStack() as stack:
        sites = [stack.enter_context(scratch_site(CONFIG)) for _ in range(arguments.daemons)]
        case_sites = [sites[number % len(sites)] for number in range(len(cases))]
        for case, site in zip(cases, case_sites, strict=True):
            onnx.save(case.model, site.inbox / f"{case.name}.onnx")
        for daemon in [site.start("--once") for site in sites]:
            daemon.wait()
        for case, site in zip(cases, case_sites, strict=True):
            if not (folder := site.outbox / case.name / "latest").exists():
                print(f"not published: {case.name}: {site.failure(case.name)[:240]}")
                continue
            published += 1
            for provider in ("cpu", "portable"):
                model = onnxd.load(folder, provider)
                if not passes(case, lambda feeds, model=model: model.run(feeds).values()):
                    wrong += 1
                    print(f"WRONG: {case.name} on {provider}")
    print(f"Published {published} of {len(cases)} ({published / len(cases):.1%}); {wrong} wrong.")


main()
