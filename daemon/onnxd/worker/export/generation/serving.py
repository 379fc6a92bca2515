"""Set up generate() or transcribe(), and keep it only if it gives transformers' answers."""

import time
from typing import Any

from onnxd.messages import Drop
from onnxd.worker.errors import blames_disk, listed
from onnxd.worker.export.generation import samples, speech_method, text_method
from onnxd.worker.export.generation.generation_config import unfollowed_settings
from onnxd.worker.export.generation.language_model import LanguageModel
from onnxd.worker.export.generation.library import Library
from onnxd.worker.export.generation.method import TOKENIZER_PATH, reason
from onnxd.worker.reference.probes import Reference


def serve(
    source: LanguageModel,
    model: Any,
    drop: Drop,
    reference: Reference,
    notes: list[str],
    obstacle: str | None,
) -> str | None:
    """Configure the method of `model`, and return the library call that it was compared with.

    `reference` gets the method's settings and a call to prove. If the method is withheld, a note
    says why, and the result is None.
    """
    is_speech = source.task == "transcribe"
    set_up: Any = speech_method.set_up if is_speech else text_method.set_up
    raw_samples = samples.as_dropped(drop.samples, is_speech) if drop.samples else []
    library, method_notes, began = Library(source.model), list[str](), time.monotonic()
    try:
        if obstacle:
            raise ValueError(obstacle)
        if unfollowed := unfollowed_settings(source.generation, is_speech):
            raise ValueError(f"it cannot follow {listed(unfollowed)} in generation_config.json")
        arguments = set_up(source, model, library, raw_samples, method_notes)
        answer = getattr(model, source.task)(*arguments)
    except Exception as error:
        if blames_disk(error):
            raise
        notes.append(f"Its run.py has no {source.task}(): {reason(error)}.")
        TOKENIZER_PATH.unlink(missing_ok=True)
        return None
    finally:
        print(f"The comparison with transformers took {time.monotonic() - began:.1f} s.")
    if model.settings.input == "ids":
        TOKENIZER_PATH.unlink(missing_ok=True)
    notes += method_notes
    reference.call = {"method": source.task, "arguments": arguments, "answer": answer}
    reference.rules.settings = model.settings.to_dict()
    return library.name
