"""Score and time the subjects. Those that take the same inputs are timed together."""

import contextlib
import itertools
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from onnxd import messages as m
from onnxd.catalog.providers import runs_on_cpu
from onnxd.config import Config
from onnxd.config.effort import EFFORTS
from onnxd.executors import Invocation, sandbox
from onnxd.executors.local import LocalExecutor
from onnxd.executors.providers import Providers
from onnxd.messages import SNAPSHOT, WORK, StageError
from onnxd.versions.subjects import Entry, Subject

_TIMING_SECONDS = 2
_MAX_SAMPLE_FOLDER_DEPTH = 8
# The models that are timed together are in memory at once.
_MAX_BYTES_TIMED_TOGETHER = 2_000_000_000


@dataclass(frozen=True)
class Settings:
    data: Path | None
    threads: int | None
    limit: int | None
    batch_size: int
    use_cpu: bool


@dataclass
class Score:
    """`reference` names the model whose answers this entry was compared with, if another."""

    subject: Subject
    entry: Entry
    round: int
    reference: str | None = None
    is_real: bool = False
    evaluation: m.Evaluation | None = None
    timing: m.Timing | None = None
    problem: str | None = None
    takes_other_inputs: bool = False

    @property
    def size_bytes(self) -> int | None:
        return self.evaluation.size_bytes if self.evaluation else None


class Comparison:
    def __init__(self, config: Config, settings: Settings, tell: Callable[..., object]) -> None:
        self._config, self._settings, self._tell = config, settings, tell
        self.notes: list[str] = []

    def run(self, subjects: Sequence[Subject]) -> list[Score]:
        scores: list[Score] = []
        with tempfile.TemporaryDirectory(prefix="onnxd-compare-") as scratch:
            self._scratch = Path(scratch)
            self._executor = LocalExecutor(
                self._config_showing(subjects), self._scratch / "sandboxes", hidden=()
            )
            with contextlib.closing(self._executor):
                # Bare ONNX files come last, so that one without a tokenizer can use that of the
                # round's first subject.
                pending = list(self._placed(subjects))
                pending.sort(key=lambda subject: not (subject.version or subject.assets))
                for number in itertools.count():
                    if not pending:
                        break
                    scores += self._round(number, pending)
                    scored = {id(score.subject) for score in scores}
                    pending = [subject for subject in pending if id(subject) not in scored]
        return scores

    def _config_showing(self, subjects: Sequence[Subject]) -> Config:
        """The configuration, with a sandbox that shows these files."""
        shown = {path for subject in subjects for path in (subject.folder, *subject.assets)}
        shown |= {entry.runnable.bundle.main for subject in subjects for entry in subject.entries}
        shown |= {target for path in shown for target in _link_targets(path, 1)}
        for data in {data for subject in subjects if (data := self._samples(subject))}:
            shown |= {data, *_link_targets(data, _MAX_SAMPLE_FOLDER_DEPTH)}
        shown = {path for path in shown if path != path.parent}
        outermost = sorted(path for path in shown if not shown.intersection(path.parents))
        security = self._config.security
        security = security.model_copy(update={"readable": (*security.readable, *outermost)})
        return self._config.model_copy(update={"security": security})

    def _samples(self, subject: Subject) -> Path | None:
        return self._settings.data or subject.samples

    def _placed(self, subjects: Sequence[Subject]) -> Iterator[Subject]:
        """Yield the subjects with the requested threads, and ONNX files on CUDA if that works."""
        config, settings = self._config, self._settings
        wants_gpu = not settings.use_cpu and "cuda" in config.providers
        wants_gpu = wants_gpu and not all(subject.version for subject in subjects)
        facts = Providers(config, self._executor).check("cuda") if wants_gpu else None
        for subject in subjects:
            entries = []
            for entry in subject.entries:
                session = entry.runnable.session
                if isinstance(facts, m.ProviderFacts) and not subject.version:
                    entry, session = replace(entry, provider="cuda"), config.session("cuda")
                session = replace(session, threads=settings.threads or session.threads)
                if runs_on_cpu(session) or not settings.use_cpu:
                    entries.append(
                        replace(entry, runnable=replace(entry.runnable, session=session))
                    )
            yield replace(subject, entries=tuple(entries))

    def _run(self, label: str, entry: Entry, request: m.Request[m.Outcome]) -> m.Outcome:
        if entry.runnable.session.libraries and not sandbox.lets_code_run(self._config):
            raise StageError("code", "Its operator library is code, which may not run here.", "")
        self._tell(label)
        provider = entry.provider if entry.provider in self._config.providers else None

        def waiting(_: float) -> None:
            self._tell("waiting for a job to end its stage", waiting=True)

        log, seconds = self._scratch / "request.log", self._config.limits.train_seconds
        invocation = Invocation(self._scratch / "job", log, seconds, provider, waiting=waiting)
        return self._executor.run(request, invocation)

    def _prepare(self, lead: Subject) -> m.Dataset:
        """Write the inputs on which the subjects of one round are scored."""
        folder, samples = self._scratch / "job", self._samples(lead)
        shutil.rmtree(folder, ignore_errors=True)
        (folder / WORK).mkdir(parents=True)
        (folder / SNAPSHOT).mkdir()
        if samples:
            (folder / SNAPSHOT / samples.name).symlink_to(samples)
        # On the CPU, in onnxd's own environment, which has the tokenizers.
        entry = replace(lead.entries[0], provider="")
        plain = replace(entry.runnable.session, provider=m.CPU, provider_options={})
        judged_rows = () if self._settings.data or self._settings.limit else lead.judged_rows
        request = m.PrepareDataset(
            replace(entry.runnable, session=plain),
            samples.name if samples else None,
            tuple(map(str, lead.assets)),
            lead.options.preprocess.message(),
            lead.options.accuracy.gate(),
            lead.hints,
            lead.options.ranges(),
            self._settings.batch_size,
            self._settings.limit,
            lead.task,
            judged_rows,
            lead.serving,
            EFFORTS[lead.options.effort].samples,
        )
        dataset = self._run(f"reading samples for {lead.model}", entry, request)
        self.notes += [f"{lead.model}: {note}" for note in dataset.notes]
        if judged_rows:
            self.notes.append(f"{lead.model}: on the samples that {lead.name} was judged on.")
        elif samples and not self._settings.data:
            self.notes.append(f"{lead.model}: on its own samples, some of which tuned any int8.")
        return dataset

    def _round(self, number: int, pending: Sequence[Subject]) -> list[Score]:
        lead = pending[0]
        try:
            is_real = not self._prepare(lead).is_made_up
        except StageError as error:
            return [Score(lead, lead.entries[0], number, problem=_problem(error))]
        scores = []
        for subject in pending:
            if subject is not lead and not self._reads_alike(subject, lead):
                continue
            source = subject if subject.version and subject.model != lead.model else lead
            first = Score(subject, subject.entries[0], number, is_real=is_real)
            self._score(first, source)
            if first.takes_other_inputs and subject is not lead:
                continue
            scores.append(first)
            for entry in subject.entries[1:]:
                scores.append(Score(subject, entry, number, is_real=is_real))
                self._score(scores[-1], source)
        self._time([score for score in scores if score.evaluation])
        return scores

    def _reads_alike(self, subject: Subject, lead: Subject) -> bool:
        if subject.input_form != lead.input_form:
            return False
        related = not subject.version or subject.model == lead.model
        same_data = (
            self._settings.data
            or subject.samples_key == lead.samples_key
            or (related and subject.samples_key is None)
        )
        unset = subject.options.preprocess == self._config.model.preprocess
        borrows = not subject.version and not subject.assets and unset
        return bool(same_data) and (borrows or subject.reading == lead.reading)

    def _score(self, score: Score, source: Subject) -> None:
        """Fill in `score`, by comparing its entry with the first entry of `source`."""
        reference, entry = source.entries[0], score.entry
        label = f"scoring {score.subject.model} {entry.variant}"
        try:
            evaluation = self._run(label, entry, m.Evaluate(entry.runnable, reference.runnable))
        except StageError as error:
            score.problem = _problem(error)
            score.takes_other_inputs = error.failure.kind == "incompatible"
            return
        score.evaluation, score.problem = evaluation, evaluation.fault
        if reference is not entry:
            score.reference = f"{source.name} {reference.variant}".strip()
        if evaluation.fixed_batch and entry is score.subject.entries[0]:
            self.notes.append(
                f"{score.subject.name}: it takes {evaluation.fixed_batch} samples at a time."
            )

    def _timing_groups(self, scores: list[Score]) -> Iterator[list[Score]]:
        """Models that run in one environment, and fit in memory together."""

        def environment(score: Score) -> str:
            return self._environment(score.entry)

        for _, alike in itertools.groupby(sorted(scores, key=environment), environment):
            group: list[Score] = []
            for score in alike:
                size = sum(member.size_bytes or 0 for member in (*group, score))
                if group and size >= _MAX_BYTES_TIMED_TOGETHER:
                    yield group
                    group = []
                group.append(score)
            yield group

    def _time(self, scores: list[Score]) -> None:
        for group in self._timing_groups(scores):
            first, *others = (score.entry.runnable for score in group)
            request = m.Benchmark(
                tuple(others) or (first,),
                first if others else None,
                _TIMING_SECONDS * len(group),
                min_rounds=3,
            )
            try:
                timings = self._run("timing", group[0].entry, request).timings
            except StageError as error:
                for score in group:
                    score.problem = f"It was not timed: {_problem(error)}"
                continue
            for score, timing in zip(group[-len(timings) :], timings, strict=True):
                score.timing = timing
            if p50_ms := timings[0].baseline_p50_ms:
                group[0].timing = replace(timings[0], p50_ms=p50_ms)

    def _environment(self, entry: Entry) -> str:
        table = self._config.providers.get(entry.provider)
        return f"{entry.runnable.session.provider} {table and table.python}"


def _link_targets(path: Path, depth: int) -> Iterator[Path]:
    """The folders that links at or under `path` lead into, which a sandbox must show too."""
    if path.is_symlink():
        yield target if (target := path.resolve()).is_dir() else target.parent
    if depth and os.access(path, os.R_OK) and path.is_dir():
        for inner in path.iterdir():
            yield from _link_targets(inner, depth - 1)


def _problem(error: StageError) -> str:
    failure = error.failure
    # Their hint names a temporary log, which is about to be deleted.
    if failure.kind in ("unexpected", "crash"):
        return failure.message
    return f"{failure.message} {failure.hint}".strip()
