"""Open a generator's graphs with their method, and change the method's settings."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from onnxd.messages import TOKENIZER, VERSION, Session
from onnxd.runtime.loading import task_classes
from onnxd.runtime.settings import DecoderSettings, GenerationRules
from onnxd.worker import sessions
from onnxd.worker.errors import reason_to_withhold

TOKENIZER_PATH = Path(VERSION, TOKENIZER)


class DifferenceError(Exception):
    """The method does not do what transformers does. The message can end a note."""


def reason(error: Exception) -> str:
    """Why something is withheld. A difference is not shortened, lest it lose a mark of privacy."""
    return str(error) if isinstance(error, DifferenceError) else reason_to_withhold(error)


def open_method(task: str, decoder: Path, session: Session) -> Any:
    """The task's model, whose graphs can be stepped. Its method works after `configure`."""
    unset = DecoderSettings(
        input="ids", rules=GenerationRules(eos_token_id=()), context=None, start=()
    )
    model_class, _ = task_classes(task)
    settings = asdict(sessions.without_spinning(session))
    model = model_class(decoder, settings, root=Path(VERSION), settings=unset)
    model.engine.start()
    return model


def configure(model: Any, settings: DecoderSettings) -> None:
    """As if the model had been loaded with these settings, but without opening its graphs again."""
    model.settings = settings
    model._start()


def publish_tokenizer(tokenizer: Any) -> None:
    TOKENIZER_PATH.parent.mkdir(parents=True, exist_ok=True)
    tokenizer.backend_tokenizer.save(str(TOKENIZER_PATH))
