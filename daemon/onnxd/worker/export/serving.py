"""Set up the task's method, and withhold it unless it answers as the model's own library does."""

import copy
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from onnxd.catalog.tasks import TASKS
from onnxd.messages import PORTABLE, TOKENIZER, VERSION
from onnxd.runtime.settings import ItemSettings
from onnxd.worker import sessions, tasks
from onnxd.worker.errors import blames_disk, reason_to_withhold
from onnxd.worker.export.libraries.base import ItemKind, Subject
from onnxd.worker.export.libraries.comparison import Comparison, DifferenceError
from onnxd.worker.export.libraries.images import Images
from onnxd.worker.export.libraries.rows import Rows
from onnxd.worker.export.libraries.sounds import Sounds
from onnxd.worker.export.libraries.texts import Texts
from onnxd.worker.export.separable import has_own_rows
from onnxd.worker.reference.probes import Probe, Reference
from onnxd.worker.values import Values

# A model takes the first kind that fits it, and the last fits any.
_ITEM_KINDS: tuple[type[ItemKind], ...] = (Texts, Sounds, Images, Rows)
# A graph is verified on its outputs as a whole. One item's answer may be this many times further
# from the source's.
_ANSWER_TOLERANCE_FACTOR = 10


@dataclass(frozen=True)
class Method:
    settings: ItemSettings
    # None if there was no library to ask.
    compared_with: str | None


def serve(
    subject: Subject,
    settings: ItemSettings,
    obstacle: str | None,
    reference: Reference,
    tolerance: float,
) -> Method | None:
    """The method, of which `reference` gets a call for the final proof.

    If it cannot be offered, a note in the subject's context says why.
    """
    notes = subject.context.notes
    earlier_notes = len(notes)
    if not obstacle:
        try:
            return _set_up(subject, settings, reference, tolerance)
        except DifferenceError as error:
            obstacle = str(error)
        except Exception as error:
            if blames_disk(error):
                raise
            obstacle = reason_to_withhold(error)
    notes[earlier_notes:] = [f"Its run.py has no {settings.method}(): {obstacle}."]
    Path(VERSION, TOKENIZER).unlink(missing_ok=True)
    reference.served.clear()
    return None


def _set_up(
    subject: Subject, settings: ItemSettings, reference: Reference, tolerance: float
) -> Method:
    rules, start = reference.rules, time.monotonic()
    kinds = (kind_class(subject) for kind_class in _ITEM_KINDS)
    kind = next(kind for kind in kinds if kind.fits())
    settings = kind.add_preparation(settings)
    if settings.unbatched or set(rules.unbatched) & set(settings.outputs):
        settings = replace(settings, batch=1, unbatched=True)
    if settings.input == "rows" and not subject.source.hints.table_library:
        settings = _with_rows_kept_together(subject, settings, reference)
    session = sessions.plain_session(subject.source.hints.libraries)
    graph = Path(PORTABLE, TASKS[subject.task].graphs[0])
    model = sessions.open_method(subject.task, graph, session, settings)
    tolerance = _ANSWER_TOLERANCE_FACTOR * max([tolerance, *rules.floors.values()])
    compared_with = _compare(kind, model, tolerance)
    if compared_with:
        print(f"Compared with {compared_with} in {time.monotonic() - start:.1f} s")
    _record_call(kind, model, reference)
    return Method(model.settings, compared_with)


def _with_rows_kept_together(
    subject: Subject, settings: ItemSettings, reference: Reference
) -> ItemSettings:
    """No library would show it if cutting a call into batches changed the answers."""
    if not settings.batch:
        return replace(settings, whole=not subject.is_separable)
    if not has_own_rows(reference.probes, subject.run):
        raise DifferenceError("it does not give one answer for each row of its inputs' first axis")
    return settings


def _compare(kind: ItemKind, model: Any, tolerance: float) -> str | None:
    """The name of the library that the method agrees with. It may narrow `model.settings`."""
    subject, settings = kind.subject, model.settings
    library = kind.open_library(settings)
    if not library:
        return None
    comparison = Comparison(tasks.load(subject.task), model, library, tolerance)
    comparison.check_each(kind.items(settings))
    try:
        comparison.check_list()
    except DifferenceError as error:
        model.settings = replace(settings, max_batch=1)
        comparison.check_list()
        subject.context.notes.append(
            f"Its {settings.method}() runs one item at a time, since padding or batching changes "
            f"the answers: {error}."
        )
    return library.name


def _record_call(kind: ItemKind, model: Any, reference: Reference) -> None:
    """Call the method on the source, and keep the runs that it makes and its answer."""
    subject, settings = kind.subject, model.settings

    def run(feeds: Values) -> Values:
        reference.served.append(Probe(feeds, subject.run(feeds), real=True))
        return reference.served[-1].expected

    model.run = run
    arguments = tasks.load(subject.task).arguments(kind.proof_items(settings), settings)
    answer = getattr(model, settings.method)(*copy.deepcopy(arguments))
    reference.call = {"method": settings.method, "arguments": arguments, "answer": answer}
