"""Write an entry point's graphs in one way after another, until they give the source's answers."""

import contextlib
import copy
import time
import traceback
from dataclasses import dataclass, replace

from onnxd.messages import ChosenTask, Evidence, StageError, private
from onnxd.worker.errors import blames_disk, brief
from onnxd.worker.export import evidence
from onnxd.worker.export.entry_point import EntryPoint
from onnxd.worker.reference.noise import learn_floors
from onnxd.worker.reference.probes import Probe, Reference, Run
from onnxd.worker.reference.tolerance import MismatchError

# Below this share of the tolerance, an export is so close that no output can be noisy.
_QUIET_SHARE = 1 / 3


@dataclass(frozen=True)
class Verified:
    entry_point: EntryPoint
    strategy: str
    task: ChosenTask
    reference: Reference
    error: float
    evidence: Evidence
    # By name, the errors of the strategies that were tried before.
    failed: dict[str, str]


def export_entry_point(entry_point: EntryPoint) -> Verified | None:
    """None if no attempt verifies, and the version can do without it."""
    errors: dict[str, str] = {}
    first_error = None
    for strategy, write in entry_point.attempts():
        is_written = False
        try:
            write()
            is_written = True
            return _verify(entry_point, strategy, errors)
        except StageError:
            raise
        except Exception as error:
            if blames_disk(error):
                raise
            print(f"--- {strategy} failed", flush=True)
            traceback.print_exc()
            errors[strategy] = brief(_cause(error), 300)
            has_read_samples = is_written and entry_point.request.drop.samples
            if has_read_samples and not isinstance(error, MismatchError):
                errors[strategy] = private(errors[strategy])
            traceback.clear_frames(error.__traceback__)  # They hold the attempt's sessions.
            first_error = first_error or error
    assert first_error
    entry_point.give_up(errors, first_error)
    return None


def _cause(error: Exception) -> Exception:
    """PyTorch's exporter wraps the error that matters in advice about itself."""
    is_wrapper = type(error).__module__.startswith("torch.onnx")
    return (
        _cause(error.__cause__) if is_wrapper and isinstance(error.__cause__, Exception) else error
    )


def _verify(entry_point: EntryPoint, strategy: str, failed: dict[str, str]) -> Verified:
    reference, run = entry_point.open()
    errors = [*_check_probes(entry_point, reference, run).values()]
    for probe in entry_point.awkward_probes(reference):
        _check_awkward(entry_point, reference, probe, run)
    _check_samples(entry_point, reference, run)
    entry_point.study(reference, run)
    found, reason = evidence.weigh(reference.probes, reference.rules, run)
    del run  # The method opens the graphs again.
    serving = entry_point.serve(reference)
    task = replace(entry_point.task, serving=serving)
    if reason:
        entry_point.notes.append(reason)
    return Verified(entry_point, strategy, task, reference, max(errors), found, dict(failed))


def _check_probes(entry_point: EntryPoint, reference: Reference, run: Run) -> dict[str, float]:
    tolerance = entry_point.tolerance
    # An ONNX file equals itself exactly, which says nothing of the noise that candidates will meet.
    if entry_point.source.is_converted:
        with contextlib.suppress(MismatchError):
            errors = reference.verify(run, tolerance)
            if max(errors.values()) < tolerance * _QUIET_SHARE:
                return errors
    if variant := entry_point.harmless_variant():
        entry_point.notes += learn_floors(reference.probes, reference.rules, tolerance, *variant)
    return reference.verify(run, tolerance)


def _check_awkward(entry_point: EntryPoint, reference: Reference, probe: Probe, run: Run) -> None:
    tolerance = entry_point.tolerance
    with contextlib.suppress(MismatchError):
        reference.check(probe, run, tolerance)
        return
    # An input this odd may have a noise floor of its own, which excuses nothing elsewhere.
    alone = Reference([probe], copy.deepcopy(reference.rules))
    if variant := entry_point.harmless_variant():
        where = f"At shape {probe.shape} {probe.about}".rstrip()
        notes = learn_floors([probe], alone.rules, tolerance, *variant)
        entry_point.notes += [f"{where}: {note}" for note in notes]
    try:
        alone.verify(run, tolerance)
    except MismatchError:
        if not entry_point.excuses(probe):
            raise


def _check_samples(entry_point: EntryPoint, reference: Reference, run: Run) -> None:
    """As many as time allows, since the gate will take these graphs for the source."""
    end = None
    for probe in entry_point.sample_probes(reference):
        end = end or time.monotonic() + entry_point.request.seconds
        reference.check(probe, run, entry_point.tolerance)
        if time.monotonic() > end:
            break
