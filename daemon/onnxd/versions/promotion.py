"""Decide which versions `latest` may name. docs/versions.md states these rules.

A version is weighed against every earlier one that is fit to be served. An earlier checkpoint may
be built after a later one, so a new version is also a rival to those that follow it.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from onnxd.catalog.metrics import METRICS
from onnxd.messages import Change, LabelScores, Manifest
from onnxd.outbox.publish import ModelFolder
from onnxd.store.history import Rivals, Version
from onnxd.store.results import Revision
from onnxd.versions.regression import MIN_SPEED_RATIO, accuracy_against, is_less_accurate

Scores = Mapping[str, LabelScores]
# Inputs that a method takes as they are, and that need nothing of the drop but its graph.
_RAW_INPUTS = ("rows", "ids")
_MIN_LABELS_TO_JUDGE_ANEW = 100


@dataclass(frozen=True)
class _Loss:
    provider: str
    text: str
    harms_quality: bool
    is_less_accurate: bool = False


def weigh(
    manifest: Manifest, scores: Scores, rivals: Rivals, previous: Manifest | None
) -> Manifest:
    """Add the regressions that a side-by-side run with `previous` cannot show, and set `held`."""
    changes = {change.provider: change for change in manifest.changes}
    losses = list(_lacks(manifest, previous)) if previous else []
    unflagged = {
        provider: values
        for provider, values in scores.items()
        if provider not in changes or not changes[provider].is_less_accurate
    }
    losses += _accuracy_losses(unflagged, rivals.earlier)
    losses += _known_losses(manifest, scores, rivals.same_weights)
    for loss in losses:
        version = (
            previous.version if previous else (rivals.earlier or rivals.same_weights)[-1].number
        )
        change = changes.get(loss.provider, Change(loss.provider, version, loss.text))
        changes[loss.provider] = replace(
            change,
            regression=" and ".join(filter(None, (change.regression, loss.text))),
            is_less_accurate=int(change.is_less_accurate or loss.is_less_accurate),
        )
    harms = [loss.harms_quality for loss in losses]
    harms += [bool(change.is_less_accurate) for change in manifest.changes if change.regression]
    return replace(manifest, changes=tuple(changes.values()), held=_is_held(manifest, harms))


def _count_labels(scores: Scores) -> int:
    return max((len(of_provider.values) for of_provider in scores.values()), default=0)


def _known_losses(
    manifest: Manifest, scores: Scores, same_weights: Sequence[Version]
) -> Iterator[_Loss]:
    """Leaving few or no labels does not clear weights that more labels have held."""
    if (count := _count_labels(scores)) >= _MIN_LABELS_TO_JUDGE_ANEW:
        return
    settled = [
        version
        for version in same_weights
        if version.is_chosen or (version.has_labels and _count_labels(version.scores) > 2 * count)
    ]
    for version in settled[-1:]:
        if version.is_held and not version.is_chosen:
            text = f"its weights are those of version {version.number}, which is held"
            yield _Loss(manifest.preference[0], text, harms_quality=True, is_less_accurate=True)


def _described(losses: Sequence[_Loss]) -> str | None:
    return "; ".join(f"{loss.provider}: {loss.text}" for loss in losses) or None


def _builds_without_labels(scores: Scores, rivals: Rivals) -> Iterator[Revision]:
    """Labels that prove these weights less accurate also hold their earlier builds."""
    others = [version for version in rivals.earlier if version not in rivals.same_weights]
    if losses := list(_accuracy_losses(scores, others)):
        for version in rivals.same_weights:
            if not version.has_labels:
                yield Revision(version.job_id, _described(losses), held=True)


def revisions(
    manifest: Manifest, scores: Scores, rivals: Rivals, outbox: ModelFolder
) -> Iterator[Revision]:
    """Weigh the later versions again, as if the new one had been built before them.

    A later version may turn out to be a regression. One that was held only for being worse than
    that version is then released.
    """
    if manifest.held:
        yield from _builds_without_labels(scores, rivals)
        return
    fit = [*rivals.earlier, Version(manifest.job.id, manifest.version, scores)]
    last_fit, has_revised = manifest, False
    for version in rivals.later:
        if version.is_held and not has_revised:
            continue
        losses = list(_accuracy_losses(version.scores, fit))
        if not (later := outbox.manifest(version.number)):  # It was pruned.
            if not version.is_held and not losses:
                fit.append(version)
            continue
        losses += [*_lacks(later, last_fit), *_speed_losses(later, last_fit)]
        is_newly_flagged = bool(losses) and not version.regression
        losses += _measured_losses(later, version.scores, fit[-1].scores)
        is_held = _is_held(later, [loss.harms_quality for loss in losses])
        if is_held != version.is_held or is_newly_flagged:
            yield Revision(version.job_id, _described(losses), is_held)
            has_revised = True
        if not is_held:
            fit.append(version)
            last_fit = later


def _measured_losses(manifest: Manifest, scores: Scores, rival_scores: Scores) -> Iterator[_Loss]:
    """The losses from a version's own job that stored scores can neither confirm nor clear."""
    for change in manifest.changes:
        provider = change.provider
        if change.is_less_accurate and not _are_paired(
            scores.get(provider), rival_scores.get(provider)
        ):
            yield _Loss(provider, change.regression or "", harms_quality=True)
        elif change.is_slower:
            text = f"{change.speed:.2f}× the speed of version {change.previous_version}"
            yield _Loss(provider, text, harms_quality=False)


def _are_paired(first: LabelScores | None, second: LabelScores | None) -> bool:
    """Whether both give the same metric on the same samples."""
    if not first or not second:
        return False
    return (first.metric, first.samples_digest) == (second.metric, second.samples_digest)


def _is_held(manifest: Manifest, harms_quality: Sequence[bool]) -> bool:
    """`harms_quality` has an entry for each of the version's losses."""
    match manifest.options["on_regression"]:
        case "hold-quality":
            return any(harms_quality)
        case "hold":
            return bool(harms_quality)
    return False


def _accuracy_losses(scores: Scores, earlier: Sequence[Version]) -> Iterator[_Loss]:
    """Accuracy losses against every earlier version, which also catches a gradual decline."""
    for provider, new in scores.items():
        better = {}
        for version in earlier:
            old = version.scores.get(provider)
            if old and _are_paired(new, old) and is_less_accurate(new, old):
                better[version.number] = old
        if better:
            pick = max if METRICS[new.metric].higher_is_better else min
            best = pick(better, key=lambda number: better[number].mean)
            text = accuracy_against(new, better[best], best)
            yield _Loss(provider, text, harms_quality=True, is_less_accurate=True)


def _lacks(new: Manifest, old: Manifest) -> Iterator[_Loss]:
    first, where = new.preference[0], f"version {old.version}"
    if new.evidence == "none" and old.evidence != "none":
        text = f"it gives one answer to everything, where {where} does not"
        yield _Loss(first, text, harms_quality=True)
    if method := _lost_method(new, old):
        yield _Loss(first, f"it has no {method}, which {where} has", harms_quality=True)
    for provider in dict.fromkeys(result.provider for result in new.results):
        if provider in old.artifacts and provider not in new.artifacts:
            yield _Loss(provider, f"no artifact, where {where} has one", harms_quality=False)


def _lost_method(new: Manifest, old: Manifest) -> str | None:
    before = old.task.serving if old.task else {}
    now = new.task.serving if new.task else {}
    if not (method := before.get("method")):
        return None
    if now.get("method") != method:
        return f"{method}()"
    if before["input"] not in (*_RAW_INPUTS, now["input"]):
        return f"{method}() for {before['input']} input"
    if before.get("chat_template") and not now.get("chat_template"):
        return f"{method}() for chats"
    return None


def _speed_losses(later: Manifest, earlier: Manifest) -> Iterator[_Loss]:
    """Speed losses between two versions that were each timed against the same third version."""
    timed = {(change.provider, change.previous_version): change for change in earlier.changes}
    for change in later.changes:
        other = timed.get((change.provider, change.previous_version))
        if not (other and other.speed and other.speed_low and change.speed and change.speed_high):
            continue
        if change.speed_high / other.speed_low < MIN_SPEED_RATIO:
            text = f"{change.speed / other.speed:.2f}× the speed of version {earlier.version}"
            yield _Loss(change.provider, text, harms_quality=False)
