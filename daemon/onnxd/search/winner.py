"""Move a search's winner into the version, once a fresh proof and timing have confirmed it."""

import shutil
from dataclasses import asdict, replace

from onnxd import messages as m
from onnxd.catalog.tasks import UNKNOWN
from onnxd.messages import PORTABLE, VERSION, StageError
from onnxd.outbox import phrases
from onnxd.search import streams
from onnxd.search.artifacts import Artifacts
from onnxd.search.candidate import ROUGH_TIMING_NOISE, Candidate
from onnxd.search.plan import Plan
from onnxd.search.ranking import rank
from onnxd.search.search import Search

# What a version may hold beyond two copies of the weights, so that small models get every format.
_SPARE_BYTES = 2 << 20
# A candidate with this share of the portable model's bytes holds the same float weights.
_WHOLE_COPY_SHARE = 0.9
# How far a shared machine's pace may change within minutes. int8 that is no further behind may
# well be the fastest, so it stays for the providers' race.
_DRIFT = 1.5
_NO_ROOM = "it would be a third copy of the weights"


def has_shared_form(exported: m.Exported) -> bool:
    """Whether Hugging Face's tools could load the version, given a graph where they look."""
    is_one_graph = len(exported.bundle.graphs) == 1
    return exported.has_model_config and is_one_graph and not exported.libraries


class Finals:
    def __init__(self, search: Search, artifacts: Artifacts) -> None:
        self._search, self._artifacts = search, artifacts
        self._target, self._trials = search.target, search.trials
        self._job_folder = search.target.stages.folder

    def add_winner(self) -> Candidate | None:
        """Put the best candidate that passes its proof into the version, and return it or None."""
        self._reject_needless_copies()
        ranking = rank(self._search)
        winner = self._first_confirmed(ranking)
        if ranking and not winner and not self._search.candidates.find(Plan()):
            # The search began from the last winner, and so had no need of the baseline.
            baseline = self._search.attempt(Plan(), even_if_late=True)
            winner = self._first_confirmed([baseline] if baseline.passed else [])
        if not winner:
            return None
        self._explain(winner)
        if self._wants_shared_form(winner):
            self._add_shared_form(winner)
        if self._target.options.keep == "passed":
            for other in ranking:
                if other is not winner and other.passed:
                    self._add(other, f"variants/{self._target.name}/{other.plan.name}", seconds=0)
        return winner

    def _reject_needless_copies(self) -> None:
        """A provider that is behind another's winner may not add a whole copy of the weights."""
        search, leader = self._search, self._target.leader
        whole_bytes = max(self._target.exported.size_bytes * _WHOLE_COPY_SHARE, _SPARE_BYTES)
        has_data_file = any((self._job_folder / PORTABLE).glob("*.data"))
        for candidate in search.candidates.passed():
            if not (leader and candidate.timing and candidate.tried):
                continue
            noise = _DRIFT if candidate.plan.is_quantized else ROUGH_TIMING_NOISE
            is_behind = candidate.timing.p50_ms > leader.p50_ms * noise
            is_hard_link = candidate.plan.is_baseline and not has_data_file
            if is_behind and not is_hard_link and candidate.tried.size_bytes > whole_bytes:
                reason = f"it is slower than the winner on {leader.provider}, and {_NO_ROOM}"
                candidate.end("rejected", reason)
        if leader and not has_data_file and not search.candidates.passed():
            search.attempt_once(Plan(), even_if_late=True)

    def _first_confirmed(self, ranking: list[Candidate]) -> Candidate | None:
        """The first candidate in `ranking` whose proof confirms it.

        If the baseline is needed and is not in `ranking`, it is appended.
        """
        a_gain_has_vanished = False
        for candidate in ranking:
            must_gain = not candidate.plan.is_baseline
            if a_gain_has_vanished and must_gain and not candidate.gains:
                continue
            if not self._add(candidate, self._target.name, self._seconds_to_time(candidate)):
                continue
            # The candidate was chosen for its first timing, so only the proof's timing counts.
            if candidate.gains or not must_gain:
                return candidate
            baseline = self._search.candidates.find(Plan())
            if not baseline:
                baseline = self._search.attempt(Plan(), even_if_late=True)
            if not baseline.passed:
                return candidate
            self._withdraw(candidate)
            a_gain_has_vanished = True
            if baseline not in ranking:
                ranking.append(baseline)
        return None

    def _is_outrun(self, candidate: Candidate) -> bool:
        """A baseline behind another provider's winner claims no speed, so it is timed briefly."""
        return candidate.plan.is_baseline and bool(self._search.hopeless_lag(1))

    def _seconds_to_time(self, candidate: Candidate) -> float:
        effort = self._target.effort
        return effort.screen if effort.screen and self._is_outrun(candidate) else effort.prove

    def _add(self, candidate: Candidate, name: str, seconds: float) -> bool:
        """Make it the artifact `name`, and time it for `seconds`. Return whether it passed."""
        target, folder = self._target, self._artifacts.folder / name
        try:
            if target.exported.judge_samples and candidate.evaluation is None:
                self._trials.judge(candidate, lossy=False)
            if not candidate.passed:
                return False
            if not self._is_outrun(candidate):
                streams.drop_if_slower(target, candidate)
            if not target.provider.compiles:
                candidate.converted = self._convert(candidate)
            folder.parent.mkdir(parents=True, exist_ok=True)
            (self._job_folder / candidate.folder).rename(folder)
            proof = self._prove(candidate, name, seconds)
        except StageError as error:
            candidate.end("failed", target.record_failure(error))
            shutil.rmtree(folder, ignore_errors=True)
            return False
        if seconds:
            candidate.proof, candidate.timing = proof, proof.timings[0]
        return True

    def _prove(self, candidate: Candidate, name: str, seconds: float) -> m.Proof:
        assert candidate.tolerance
        plan, model, benchmark = candidate.plan, candidate.runnable, None
        if seconds:
            benchmark = m.Benchmark(
                (),
                self._trials.baseline,
                seconds,
                "final",
                min_runs=2,
                is_uneven=candidate.recheck_share > 0,
                other_shapes="samples" if plan.is_final else "probes",
            )
        exact = self._trials.tolerance(Plan(), self._target.session)
        request = m.Prove(
            name,
            model.session,
            candidate.tolerance,
            exact,
            benchmark,
            model.bundle.entry,
            plan.is_baseline,
        )
        return self._artifacts.prove(self._target.place("prove", plan), plan, model.bundle, request)

    def _withdraw(self, candidate: Candidate) -> None:
        folder = self._artifacts.folder / self._target.name
        (folder / "profile.json").unlink()
        folder.rename(self._job_folder / candidate.folder)
        del self._artifacts.entries[self._target.name]
        candidate.proof = None

    def _copies_that_fit(self, candidate: Candidate) -> int:
        """How many more copies of it fit, if a version holds its weights at most twice."""
        assert candidate.tried
        room, size = self._target.exported.size_bytes + _SPARE_BYTES, candidate.tried.size_bytes
        has_data_file = any((self._job_folder / PORTABLE).glob("*.data"))
        if has_data_file or not self._trials.keeps_portable_files(candidate.plan):
            room -= size
        return room // size

    def _convert(self, candidate: Candidate) -> m.Converted:
        """Add the .ort format, if there is room for it beside the shared form."""
        assert candidate.tolerance
        copies_needed = 2 if self._wants_shared_form(candidate) else 1
        if self._target.options.ort == "auto" and self._copies_that_fit(candidate) < copies_needed:
            return m.Converted(obstacle=f'{_NO_ROOM}; ort = "always" adds it')
        request = m.Convert(candidate.runnable, candidate.tolerance)
        return self._target.run("convert", candidate.plan, request)

    def _wants_shared_form(self, candidate: Candidate) -> bool:
        if self._target.name != "cpu" or not has_shared_form(self._target.exported):
            return False
        is_one_graph = len(candidate.runnable.bundle.graphs) == 1
        return is_one_graph and not self._trials.keeps_portable_files(candidate.plan)

    def _add_shared_form(self, winner: Candidate) -> None:
        if "vnni" in winner.runnable.session.requires.get("cpu_features", {}):
            obstacle: str | None = "the winner needs a processor with VNNI"
        elif not winner.plan.is_final and self._copies_that_fit(winner) < 1:
            obstacle = _NO_ROOM
        else:
            obstacle = self._share(winner)
        if obstacle:
            winner.reason += f"; {m.SHARED}/ holds the portable model in its place: {obstacle}"

    def _share(self, winner: Candidate) -> str | None:
        """Write the winner in the form that Hugging Face's tools load. Return why not, or None."""
        published = replace(winner.runnable, bundle=winner.runnable.bundle.at(f"{VERSION}/cpu"))
        graph = self._search.builds.build(winner.plan).model
        request = m.Share(graph, published, f"{VERSION}/cpu/{m.SHARED}", winner.plan.is_final)
        try:
            return self._target.run("convert", winner.plan, request).obstacle
        except StageError as error:
            shutil.rmtree(self._job_folder / request.folder, ignore_errors=True)
            return self._target.record_failure(error)

    def _float32_attends_on_cpu(self) -> bool:
        exported = self._target.exported
        has_operator = "GroupQueryAttention" in exported.operators
        return self._target.provider.on_gpu and has_operator and exported.precision == "float32"

    def _explain(self, winner: Candidate) -> None:
        """Give the winner, and each other candidate that passed, its reason."""
        assert winner.timing
        reason = phrases.gain(asdict(winner.timing))
        if winner.timing.speedup and not winner.gains and not winner.plan.is_baseline:
            reason += "; the baseline itself did not pass"
        if self._float32_attends_on_cpu():
            reason += "; CUDA has no float32 GroupQueryAttention, so "
            if winner.plan.lossy_recipes:
                reason += "the baseline attends on the CPU, which flatters this speedup"
            else:
                reason += "this artifact attends on the CPU"
        if self._target.task.name == UNKNOWN.name and self._target.options.task == "auto":
            evaluations = (candidate.evaluation for candidate in self._search.candidates)
            refused = [
                evaluation for evaluation in evaluations if evaluation and not evaluation.passed
            ]
            if refused:
                reason += f"; {phrases.task_advice(refused)}"
        winner.end("published", reason)
        for candidate in self._search.candidates:
            if candidate.status == "passed":
                both_gain = winner.gains and candidate.gains
                candidate.reason = f"not faster than {winner.plan.name}" if both_gain else "no gain"
