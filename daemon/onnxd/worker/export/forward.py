"""The forward pass, which every source has. It becomes model.onnx."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx

from onnxd.catalog.tasks import TASKS
from onnxd.messages import PORTABLE, Bundle, LibrarySpeed, Session
from onnxd.worker import sessions, tasks
from onnxd.worker.errors import is_own_fault
from onnxd.worker.export import graph_summary, outputs
from onnxd.worker.export.entry_point import Attempt, EntryPoint
from onnxd.worker.export.libraries.base import Subject
from onnxd.worker.export.libraries.rows import library_speeds
from onnxd.worker.export.missing import fills_gaps, probe_missing, refusing_negative_ids
from onnxd.worker.export.openvino_faults import UNFILLED_GAPS
from onnxd.worker.export.probing import Probing
from onnxd.worker.export.separable import separable_row_size
from onnxd.worker.export.serving import serve
from onnxd.worker.export.state import state_output
from onnxd.worker.graph.facts import GraphFacts
from onnxd.worker.inputs.search import TIES
from onnxd.worker.reference.probes import Probe, Reference, Run
from onnxd.worker.reference.tolerance import MismatchError
from onnxd.worker.samples.batches import read_batch
from onnxd.worker.samples.split import REAL_PROBES, SMALL_BATCH

_TIE_BREAKERS = {"TopK", "ArgMax", "ArgMin", "NonMaxSuppression", "MaxUnpool"}


class ForwardPass(EntryPoint):
    bundle = Bundle(PORTABLE)
    library_speeds: tuple[LibrarySpeed, ...] = ()
    non_negative: tuple[str, ...] = ()
    state_output = ""

    def attempts(self) -> Iterator[Attempt]:
        for name, write in self.source.strategies():
            yield name, functools.partial(self._write, write)

    def _write(self, write: Callable[[Path], None]) -> None:
        Path(PORTABLE).mkdir(parents=True, exist_ok=True)
        for file in self.bundle.files():
            file.unlink()
        write(self.bundle.main)

    def open(self) -> tuple[Reference, Run]:
        request, path, libraries = self.request, self.bundle.main, self.source.hints.libraries
        graph = onnx.load(path, load_external_data=False)
        self.notes = [*self.source.notes, *self.source.export_notes]
        self._probing = probing = Probing(request, self.source, GraphFacts(graph), self.notes)
        self.task = tasks.recognize(probing.gather_clues())
        task = tasks.load(self.task.name)
        if derive := task.extend(probing.clues, graph, self.notes):
            onnx.save(graph, path)
            probing.add_outputs(GraphFacts(graph), derive)
        self.facts = probing.facts
        self.summary = graph_summary.summarize(graph, self.facts)
        self.precision = graph_summary.precision(graph)
        self.tolerance = (
            request.tolerance if self.precision == "float32" else request.half_tolerance
        )
        self.checker = graph_summary.checker_verdict(path)
        if self.checker != "passed":
            warning = f"Warning: the ONNX checker objects, but the runtime runs it: {self.checker}"
            self.notes.append(warning)

        model = sessions.open_plain(path, libraries)
        probes = probing.probes(task)
        self.splits = probing.splits
        if probing.batching.wide and not probing.batching.fixed:
            self.wide_batch = probing.batching.largest
        rules = outputs.learn_rules(self.task.name, probing.clues, probes, probing.run)
        rules.batch_axes = probing.dimensions.batch_axes()
        outputs.add_scores(path, self.facts, probes, rules, libraries)
        return Reference(probes, rules), task.drive(model)

    def harmless_variant(self) -> tuple[str, Run] | None:
        return self.source.harmless_variant()

    def awkward_probes(self, reference: Reference) -> Iterator[Probe]:
        return self._with_scores(self._probing.awkward(), reference)

    def _with_scores(self, probes: Iterator[Probe], reference: Reference) -> Iterator[Probe]:
        path, libraries = self.bundle.main, self.source.hints.libraries
        for probe in probes:
            outputs.add_scores(path, self.facts, [probe], reference.rules, libraries)
            yield probe

    def excuses(self, probe: Probe) -> bool:
        if probe.about != TIES or _TIE_BREAKERS.isdisjoint(self.summary.operators):
            return False
        self.notes.append("Where inputs tie exactly, it may pick another than PyTorch.")
        return True

    def sample_probes(self, reference: Reference) -> Iterator[Probe]:
        judge = [(len(rows), "judge", index) for index, rows in enumerate(self.splits.judge)]
        tune = [(len(rows), "tune", index) for index, rows in enumerate(self.splits.tune)]
        # Large batches come last, since one alone may take several times as long as is allowed.
        batches = sorted(judge[REAL_PROBES:] + tune, key=lambda batch: batch[0] > SMALL_BATCH)
        for _, split, index in batches:
            probe = self._probing.real_probe(read_batch(split, index).feeds)
            # Ties cannot be told without the scores, so indices are left to the other probes.
            for name in reference.rules.picks:
                del probe.expected[name]
            yield probe

    def study(self, reference: Reference, run: Run) -> None:
        probes, rules = reference.probes, reference.rules
        self.row_size = separable_row_size(self.facts, probes, rules, run)
        self.state_output = state_output(probes)
        real = sorted((probe for probe in probes if probe.real), key=lambda probe: probe.shape)
        usual = real[-1] if real else probes[0]
        reference.missing, rules.nan_reaches = probe_missing(self.facts, usual, self._probing.run)
        if reference.missing and any(fills_gaps(self.facts, p.name) for p in self.facts.inputs):
            self.summary = replace(self.summary, openvino_fault=UNFILLED_GAPS)
        self.non_negative = refusing_negative_ids(self.facts, usual, self._probing.run)
        self._add_probes_for_candidates(reference, run)
        for name in rules.random:
            self.notes.append(f'Output "{name}" is random, so its values were not compared.')

    def _add_probes_for_candidates(self, reference: Reference, run: Run) -> None:
        """Those that the export passes. A tie, or a row that sees nothing, has no one answer."""
        for probe in self._with_scores(self._probing.for_candidates(), reference):
            with contextlib.suppress(MismatchError):
                reference.check(probe, run, self.tolerance)
                reference.probes.append(probe)

    def serve(self, reference: Reference) -> dict[str, Any]:
        probing, name = self._probing, self.task.name
        task, context = tasks.load(name), probing.context()
        if not TASKS[name].method or not context.inputs:
            return {}
        settings = replace(
            task.settings(probing.clues),
            method=TASKS[name].method,
            batch=probing.fixed_batch(),
            max_batch=probing.max_batch(),
        )
        example, samples = reference.probes[0].feeds, probing.sample_items
        subject = Subject(
            self.request,
            self.source,
            name,
            context,
            probing.run,
            example,
            samples,
            self.row_size > 0,
        )
        obstacle = self.source.hints.obstacle or task.obstacle(probing.clues)
        method = serve(subject, settings, obstacle, reference, self.tolerance)
        self.notes += context.notes
        if not method:
            return {}
        self.task = replace(self.task, compared_with=method.compared_with)
        if self.source.hints.table_library:
            session = sessions.without_spinning(Session())
            model = sessions.open_method(name, self.bundle.main, session, method.settings)
            self.library_speeds = library_speeds(self.source, model)
        reference.rules.settings = method.settings.to_dict()
        return method.settings.to_dict()

    def give_up(self, errors: dict[str, str], first_error: Exception) -> None:
        raise first_error if is_own_fault(first_error) else self.source.failure(errors)
