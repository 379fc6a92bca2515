"""Move a search's winners into the version, and prove each through the version's run.py."""

import shutil
from dataclasses import asdict, replace
from pathlib import Path

from onnxd import messages as m
from onnxd.catalog.providers import UNSIGNED_WEIGHTS
from onnxd.catalog.tasks import UNKNOWN
from onnxd.executors.stages import Stages
from onnxd.messages import PORTABLE, VERSION, StageError
from onnxd.outbox import manifest, phrases
from onnxd.outbox.proven import digests_to_prove
from onnxd.outbox.run_py import write_code
from onnxd.search.candidate import BASELINE, Candidate, Plan
from onnxd.search.search import Search
from onnxd.store.queue import Place

# What a version may hold beyond two copies of the weights, so that small models lack nothing.
_SPARE_BYTES = 2 << 20
_NO_ROOM = "it would be a third copy of the weights"


def has_shared_form(exported: m.Exported) -> bool:
    """Whether Hugging Face's tools could load the version, given a graph where they look."""
    return exported.has_model_config and not exported.libraries and len(exported.graphs) == 1


class Artifacts:
    def __init__(self, stages: Stages, exported: m.Exported) -> None:
        self.stages, self.exported = stages, exported
        self.folder, self._graphs = stages.folder / VERSION, exported.graphs
        self.entries: dict[str, m.Artifact] = {}

    def _prove(self, place: Place, plan: Plan, request: m.Prove) -> m.Proof:
        name, task = request.artifact, self.exported.task
        files = {kind: f"{name}/model.{kind}" for kind in ("onnx", "ort")}
        files = {kind: path for kind, path in files.items() if (self.folder / path).exists()}
        libraries = tuple(f"lib/{Path(library).name}" for library in request.session.libraries)
        session = replace(request.session, libraries=libraries)
        entry = m.Artifact(plan.name, files, session, {}, plan.steps, self._graphs)
        write_code(self.folder)
        proven = digests_to_prove(self.folder, name, entry, self.stages.heartbeat)
        entry = replace(entry, proven=proven)
        manifest.write_draft(self.folder, task, {name: entry})
        unchanged = m.Bundle(PORTABLE, self._graphs).paths if name == "portable" else None
        proof = self.stages.run(place, request, unchanged)
        self.entries[name] = replace(entry, errors=proof.errors, output_sizes=proof.output_sizes)
        return proof

    def add_portable(self, tolerance: float) -> m.Session:
        """Return its settings: the runtime's own optimizations, unless they change its answers."""

        def proven(level: m.Level) -> m.Session:
            config = UNSIGNED_WEIGHTS if self.exported.precision == "quantized" else {}
            session = m.Session(
                config=config, optimization=level, libraries=self.exported.libraries
            )
            request = m.Prove("portable", session, tolerance, tolerance)
            self._prove(Place("verify", "portable", "plain"), Plan("plain"), request)
            return session

        try:
            return proven("all")
        except StageError:
            return proven("disabled")

    def add_winner(self, search: Search) -> Candidate | None:
        ranking = search.ranking()
        doubted = False
        for candidate in ranking:
            if doubted and candidate.plan.name != BASELINE and not candidate.gains:
                continue
            if not self._add(search, candidate, search.provider, search.effort.prove):
                continue
            # Its own first timing chose it, so only this fresh one counts.
            if candidate.plan.name != BASELINE and not candidate.gains:
                plain = search.find(Plan()) or search.attempt(Plan(), always=True)
                if plain.passed:
                    self._withdraw(candidate, search.provider)
                    ranking += [plain] * (plain not in ranking)
                    doubted = True
                    continue
            self._explain(search, candidate)
            if self._wants_shared_form(search, candidate):
                self._share(search, candidate)
            for other in ranking if search.options.keep == "passed" else ():
                if other is not candidate and other.passed:
                    self._add(search, other, f"variants/{search.provider}/{other.plan.name}", 0)
            return candidate
        return None

    def _add(self, search: Search, candidate: Candidate, name: str, seconds: float) -> bool:
        model, plan = search.runnable(candidate), candidate.plan
        final = m.Benchmark((), search.baseline, seconds, "final", min_runs=2) if seconds else None
        try:
            if search.exported.judge_samples and candidate.evaluation is None:
                search.judge(candidate, lossy=False)
            if not candidate.passed:
                return False
            if not search.traits.compiles:
                candidate.converted = self._convert(search, candidate)
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.stages.folder / candidate.folder).rename(self.folder / name)
            request = m.Prove(
                name, model.session, candidate.tolerance, search.tolerance(Plan()), final
            )
            proof = self._prove(search.place("prove", plan), plan, request)
        except StageError as error:
            candidate.end("failed", self.stages.record_failure(error).message)
            shutil.rmtree(self.folder / name, ignore_errors=True)
            return False
        if seconds:
            candidate.proof, candidate.timing = proof, proof.timings[0]
        return True

    def _wants_shared_form(self, search: Search, candidate: Candidate) -> bool:
        is_portable = search.is_unchanged(candidate.plan)
        return search.provider == "cpu" and has_shared_form(self.exported) and not is_portable

    def _spare_copies(self, search: Search, candidate: Candidate) -> int:
        """How many more copies of it fit, if a version holds its weights at most twice."""
        assert candidate.tried
        room, size = self.exported.size_bytes + _SPARE_BYTES, candidate.tried.size_bytes
        has_data_file = any((self.stages.folder / PORTABLE).glob("*.data"))
        if has_data_file or not search.is_unchanged(candidate.plan):
            room -= size
        return room // size

    def _convert(self, search: Search, candidate: Candidate) -> m.Converted:
        needed = 2 if self._wants_shared_form(search, candidate) else 1
        spare = self._spare_copies(search, candidate)
        if search.options.ort == "auto" and spare < needed:
            return m.Converted(obstacle=f'{_NO_ROOM}; ort = "always" adds it')
        request = m.Convert(search.runnable(candidate), candidate.tolerance)
        return self.stages.run(search.place("convert", candidate.plan), request)

    def _share(self, search: Search, winner: Candidate) -> None:
        if self._spare_copies(search, winner) < 1:
            winner.reason += f"; {m.SHARED}/ holds the portable model in its place: {_NO_ROOM}"
            return
        graph, won = search.build(Candidate(winner.plan, "")), search.runnable(winner)
        assert graph
        request = m.Share(
            m.Runnable(graph, winner.plan.settings(search.session)),
            replace(won, bundle=won.bundle.at(f"{VERSION}/cpu")),
            f"{VERSION}/cpu/{m.SHARED}",
        )
        try:
            obstacle = self.stages.run(search.place("convert", winner.plan), request).obstacle
        except StageError as error:
            obstacle = self.stages.record_failure(error).message
            shutil.rmtree(self.stages.folder / request.folder, ignore_errors=True)
        if obstacle:
            winner.reason += f"; {m.SHARED}/ holds the portable model in its place: {obstacle}"

    def _withdraw(self, candidate: Candidate, name: str) -> None:
        (self.folder / name / "profile.json").unlink()
        (self.folder / name).rename(self.stages.folder / candidate.folder)
        del self.entries[name]
        candidate.proof = None

    def _explain(self, search: Search, winner: Candidate) -> None:
        assert winner.timing
        reason = phrases.gain(asdict(winner.timing))
        if winner.timing.speedup and not winner.gains and winner.plan.name != BASELINE:
            reason += "; the baseline itself did not pass"
        is_guess = self.exported.task.name == UNKNOWN.name and search.options.task == "auto"
        refused = [
            c.evaluation for c in search.candidates if c.evaluation and not c.evaluation.passed
        ]
        if is_guess and refused:
            reason += f"; {phrases.task_advice(refused)}"
        winner.end("published", reason)
        for candidate in search.candidates:
            if candidate.status == "passed":
                slower = f"not faster than {winner.plan.name}"
                candidate.reason = slower if winner.gains and candidate.gains else "no gain"
