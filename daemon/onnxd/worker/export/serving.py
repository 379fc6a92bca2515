"""Set up the task's method, and check that it reads items as the source's library does."""

import copy
from pathlib import Path
from typing import Any

import numpy as np

from onnxd.catalog.tasks import TASKS
from onnxd.messages import PORTABLE, TOKENIZER, VERSION, Preprocess, Session
from onnxd.runtime.images import prepare_image
from onnxd.runtime.settings import ImageInput
from onnxd.worker import sessions, tasks
from onnxd.worker.errors import reason_to_withhold
from onnxd.worker.reference.probes import Probe, Reference, Run
from onnxd.worker.samples import images, text
from onnxd.worker.samples.context import Context, has_tokenizer
from onnxd.worker.values import Values

_TEXTS = [
    "Zoë O'Brien flew from São Paulo to 東京 on 3 May, for $1,200.",
    "Who flew?",
    "A text that is long enough to be cut, whatever it says. " * 45,
]
# In units of the pixels' own deviation. Two libraries' filters differ by a hundredth of that.
_RESIZE_ERROR = 0.03


def _pictures() -> list[Any]:
    """One wide and one tall, with detail enough to show a wrong filter or crop."""
    rng = np.random.default_rng(0)
    blocks = (rng.integers(0, 256, (*shape, 3), np.uint8) for shape in ((21, 37), (40, 23)))
    return [own.repeat(11, 0).repeat(11, 1) for own in blocks]


def _for_text(model: Any) -> Any:
    tokenizer, fixed = text.load_tokenizer("it"), model.input_ports[0].shape[-1]
    length = fixed if isinstance(fixed, int) else text.token_limit(tokenizer)
    tokenizer.backend_tokenizer.save(f"{VERSION}/{TOKENIZER}")
    model.serving |= {"input": "text", "length": length, "pad_id": tokenizer.pad_token_id}
    model.serving["has_type_ids"] = "token_type_ids" in tokenizer("a", "b")
    items = [*_TEXTS, (_TEXTS[1], _TEXTS[2])]
    theirs = [tokenizer([item], truncation=True, max_length=length).input_ids[0] for item in items]
    if theirs != [encoding.ids for encoding in model._encode(items)]:
        raise ValueError("its tokenizer does more than a tokenizer.json can")
    marks = {tokenizer.cls_token_id, tokenizer.sep_token_id} - {None}
    model.serving["special_ids"] = sorted(marks)
    return _TEXTS


def _for_images(model: Any, context: Context, preprocess: Preprocess) -> Any:
    processor = images.image_processor() if images.uses_processor(preprocess) else None
    how = (
        images.processor_steps(processor) if processor else images.chosen_steps(context, preprocess)
    )
    for picture in _pictures() if processor else ():
        ours = prepare_image(picture, ImageInput.from_dict(how))[0]
        theirs = np.asarray(processor(images=picture, return_tensors="np")["pixel_values"][0])  # type: ignore[misc]
        if (
            ours.shape != theirs.shape
            or np.abs(ours - theirs).mean() > _RESIZE_ERROR * theirs.std()
        ):
            raise ValueError(f"onnxd cannot repeat what {type(processor).__name__} does")
    model.serving |= {"input": "image", "image": how}
    return _pictures()[: 2 if how.get("crop") else 1]


def _items(model: Any, reference: Reference, context: Context, preprocess: Preprocess) -> Any:
    first = context.inputs[0]
    if first.type.startswith("int") and has_tokenizer():
        return _for_text(model)
    says_how = images.uses_processor(preprocess) or preprocess != Preprocess()
    is_image = len(first.shape or ()) == 4 and (says_how or first.type == "uint8")
    if is_image or context.image_defaults:
        return _for_images(model, context, preprocess)
    model.serving["input"] = "rows"
    return reference.probes[0].feeds


def serve(
    reference: Reference,
    context: Context,
    preprocess: Preprocess,
    batches: Values,
    libraries: tuple[str, ...],
    source: Run,
) -> dict[str, Any]:
    """Return the manifest's `serving`, and keep in `reference` a call for the final proof.

    If the method cannot be offered, a note in `context` says why.
    """
    rules, row = reference.rules, TASKS[reference.rules.task]
    if not row.method or not context.inputs:
        return {}
    session = Session(optimization="disabled", libraries=libraries)
    model = sessions.open_draft(row.name, Path(PORTABLE, row.graphs[0]), session)
    model.serving = {"method": row.method, "unbatched": False} | batches | rules.settings

    def run(feeds: Values) -> Values:
        reference.served.append(Probe(feeds, source(feeds), real=True))
        return reference.served[-1].expected

    try:
        if obstacle := model.serving.pop("obstacle", ""):
            raise ValueError(obstacle)
        items = _items(model, reference, context, preprocess)
        if model.serving["unbatched"] or set(rules.unbatched) & {*rules.settings["outputs"]}:
            model.serving |= {"batch": 1, "unbatched": True}
        arguments, model.run = tasks.load(row.name).arguments(items, model.serving), run
        answer = getattr(model, row.method)(*copy.deepcopy(arguments))
    except Exception as error:
        context.notes.append(f"Its run.py has no {row.method}(): {reason_to_withhold(error)}.")
        Path(VERSION, TOKENIZER).unlink(missing_ok=True)
        reference.served.clear()
        return {}
    reference.call = {"method": row.method, "arguments": arguments, "answer": answer}
    rules.settings = model.serving
    return dict(model.serving)
