"""One job's phases in this process: the real worker and runtime, with speeds that a test sets."""

import contextlib
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

from onnxd import messages as m
from onnxd.catalog.recipes import RECIPES
from onnxd.config import Config, Options
from onnxd.executors.stages import Stages
from onnxd.jobs import phases
from onnxd.messages import wire
from onnxd.search.plan import Plan
from onnxd.store.database import open_for_writing
from onnxd.store.queue import Queue
from onnxd.worker.process.handlers import handle

FACTS = m.ProviderFacts({}, {}, 99, 99)


def processor(*features):
    return replace(FACTS, hardware={"name": "one", "features": list(features)})


def stored_plan(recipe, **settings):
    """A last winner with one recipe, as the database returns it."""
    return json.loads(json.dumps(Plan().then(RECIPES[recipe], **settings).record()))


class Job:
    """`speeds` maps a recipe to the factor by which it speeds up any candidate that has it.

    `folder` holds the files beside the model, such as a tokenizer and a samples.txt.
    """

    def __init__(self, root, model, samples=None, speeds=None, folder=None, **options):
        self.speeds, self.requests, self.final = speeds or {}, [], {}
        self.options = Options(threads=1, **options)
        config = Config.model_validate({"paths": {"state": root}})
        snapshot = config.paths.job(1) / m.SNAPSHOT
        snapshot.mkdir(parents=True)
        (snapshot.parent / "logs").mkdir()
        onnx.save(model, snapshot / "net.onnx")
        np.savez(snapshot / "net.npz", **samples or {})
        queue = Queue(open_for_writing(root))
        drop = m.Drop("net", "net.onnx", "file", samples=samples and "net.npz")
        if folder:
            shutil.copytree(folder, snapshot, dirs_exist_ok=True)
            files = {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}
            texts = next((name for name in files if name.startswith("samples.")), None)
            drop = replace(drop, assets=tuple(sorted(files - {texts})), samples=texts)
        queue.submit(drop, "net.onnx", "digest", {}, id)
        self.stages = Stages(queue.claim(), config, queue.progress, int).through(self)
        self.stages.cache.begin(None)
        self.folder = self.stages.folder
        self.prepared = phases.prepare(self.stages, self.options)

    def optimize(self, provider="cpu", last_winner=None, facts=FACTS, leader=None):
        """The results by name, in the order in which they were tried."""
        environment = last_winner and FACTS.environment
        assignment = phases.Assignment(provider, self.prepared, last_winner, environment, None)
        self.optimized = phases.optimize(self.stages, self.options, assignment, facts, leader)
        self.winner = next((r for r in self.optimized.results if r.status == "published"), None)
        return {row.variant: row for row in self.optimized.results if row.is_opt}

    def run(self, request, invocation):
        self.requests.append(request)
        name = self.stages.place.variant
        match request:
            case m.Benchmark():
                names = [name or Path(model.bundle.folder).name for model in request.candidates]
                return m.Benchmarked(tuple(map(self._timing, names)))
            case m.Trial():
                tried = self.work(replace(request, benchmark=m.Benchmark((), None, 0)))
                timed = m.Benchmarked(() if tried.refusal else (self._timing(name),))
                return replace(tried, benchmarked=timed)
            case m.Prove(benchmark=m.Benchmark()):
                proof = self.work(replace(request, benchmark=replace(request.benchmark, seconds=0)))
                return replace(proof, timings=(self._timing(name, self.final.get(name)),))
        return self.work(request)

    def work(self, request):
        with contextlib.chdir(self.folder):
            wire.write(path := Path("logs/request.json"), request)
            handle(path, answer := Path("logs/outcome.json"))
            outcome = wire.read(answer, request.outcome, m.Failure)
        if isinstance(outcome, m.Failure):
            raise m.StageError(outcome.kind, outcome.message, outcome.hint)
        return outcome

    def _timing(self, name, speed=None):
        parts = name.split("+")
        factors = (f for key, f in self.speeds.items() for part in parts if part.startswith(key))
        speed = speed or float(np.prod([1.0, *factors]))
        shape, ms = self.prepared.exported.shapes[0], 100 / speed
        return m.Timing(shape, 1, ms, ms, 1000 / ms, 100, speed, speed / 1.02, speed * 1.02)
