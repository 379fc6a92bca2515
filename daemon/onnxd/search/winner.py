"""Move a search's winners into the version, and prove each through the version's run.py."""

from __future__ import annotations

import shutil
from dataclasses import asdict
from typing import Any

from onnxd import messages as m
from onnxd.executors.stages import Stages
from onnxd.messages import PORTABLE, VERSION, StageError
from onnxd.outbox import manifest
from onnxd.search.candidate import BASELINE, Candidate, Plan, is_gain
from onnxd.search.search import Search
from onnxd.store.queue import Place


class Artifacts:
    def __init__(self, stages: Stages, exported: m.Exported) -> None:
        self.stages, self.exported = stages, exported
        self.folder = stages.folder / VERSION
        self.entries: dict[str, dict[str, Any]] = {}

    def _prove(self, place: Place, name: str, request: m.Prove) -> m.Proof:
        entry = manifest.artifact_entry(self.folder, name, place.variant or "", request.session)
        manifest.write_manifest(self.folder, {"artifacts": {name: entry}})
        proof = self.stages.run(place, request, m.Proof, [PORTABLE] if name == "portable" else None)
        self.entries[name] = entry | {"errors": proof.errors}
        return proof

    def add_portable(self, tolerance: float) -> m.Session:
        """Return its settings: the runtime's own optimizations, unless they change its answers."""

        def proven(level: m.Level) -> m.Session:
            session = m.Session(optimization=level, libraries=self.exported.libraries)
            request = m.Prove("portable", session, None, tolerance, 0)
            self._prove(Place("verify", "portable", "plain"), "portable", request)
            return session

        try:
            return proven("all")
        except StageError:
            return proven("disabled")

    def add_winner(self, search: Search) -> Candidate | None:
        ranking = search.ranking()
        doubted = False
        for candidate in ranking:
            if doubted and candidate.plan.name != BASELINE and not is_gain(candidate.timing):
                continue
            if not self._add(search, candidate, search.provider, search.effort.prove):
                continue
            # Its own first timing chose it, so only this fresh one counts.
            if candidate.plan.name != BASELINE and not is_gain(candidate.timing):
                plain = search.find(Plan()) or search.attempt(Plan(), always=True)
                if plain.passed:
                    self._withdraw(candidate, search.provider)
                    ranking += [plain] * (plain not in ranking)
                    doubted = True
                    continue
            self._explain(search, candidate)
            for other in ranking if search.options.keep == "passed" else ():
                if other is not candidate and other.passed:
                    self._add(search, other, f"variants/{search.provider}/{other.plan.name}", 0)
            return candidate
        return None

    def _add(self, search: Search, candidate: Candidate, name: str, seconds: float) -> bool:
        assert candidate.tried
        request = m.Prove(
            name, candidate.tried.session, search.baseline, candidate.tolerance, seconds
        )
        try:
            if search.exported.judge_samples and candidate.quality is None:
                search.judge(candidate, lossy=False)
            if not candidate.passed:
                return False
            if not search.compiles:
                convert = m.Convert(candidate.folder, request.session, candidate.tolerance)
                place = search.place("convert", candidate.plan)
                candidate.converted = self.stages.run(place, convert, m.Converted)
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.stages.folder / candidate.folder).rename(self.folder / name)
            proof = self._prove(search.place("prove", candidate.plan), name, request)
        except StageError as error:
            candidate.end("failed", self.stages.record_failure(error).message)
            shutil.rmtree(self.folder / name, ignore_errors=True)
            return False
        self.entries[name]["recipe"] = [asdict(step) for step in candidate.plan.steps]
        if seconds:
            candidate.proof, candidate.timing = proof, proof.timings[0]
        return True

    def _withdraw(self, candidate: Candidate, name: str) -> None:
        (self.folder / name / "profile.json").unlink()
        (self.folder / name).rename(self.stages.folder / candidate.folder)
        del self.entries[name]
        candidate.proof = None

    def _explain(self, search: Search, winner: Candidate) -> None:
        assert winner.timing
        gain = is_gain(winner.timing)
        if winner.timing.speedup is None:
            winner.end("published", "the baseline does not run, so there is no speedup to give")
        elif gain or winner.plan.name == BASELINE:
            winner.end(
                "published", f"{winner.speedup:.2f}× as fast as the baseline" if gain else "no gain"
            )
        else:
            winner.end("published", "no gain; the baseline itself did not pass")
        for candidate in search.candidates:
            if candidate.status == "passed":
                slower = f"not faster than {winner.plan.name}"
                candidate.reason = slower if gain and is_gain(candidate.timing) else "no gain"
