"""A PEFT adapter, merged into the model that it tunes."""

import json
import shutil
from pathlib import Path
from typing import Any

from onnxd.messages import ADAPTER_CONFIG, SNAPSHOT, WORK, Export, StageError
from onnxd.worker.errors import brief, explained, listed, require_trust
from onnxd.worker.export.formats import shown
from onnxd.worker.export.formats.checkpoint import read_checkpoint
from onnxd.worker.export.formats.examples import Example
from onnxd.worker.export.formats.flat import Flat
from onnxd.worker.reference.tolerance import relative_error
from onnxd.worker.samples.context import ASSETS

_HEADS = {
    "SEQ_CLS": "SequenceClassification",
    "TOKEN_CLS": "TokenClassification",
    "QUESTION_ANS": "QuestionAnswering",
    "CAUSAL_LM": "CausalLM",
}
_PREFIX = "base_model.model."
_MERGE_ERROR = 1e-4


class Adapter:
    def __init__(self, folder: Path) -> None:
        self.folder, self.name = folder, shown(folder)
        with explained("corrupt", f"{self.name}/{ADAPTER_CONFIG} is damaged", "Copy it again."):
            self.config = dict(json.loads((folder / ADAPTER_CONFIG).read_bytes()))
        files = [folder / f"adapter_model.{end}" for end in ("safetensors", "bin")]
        self.weights = read_checkpoint(next(filter(Path.exists, files), files[0]))

    def refusal(self, why: str) -> StageError:
        hint = "Drop the tuned model's whole state_dict(), with a model.py that builds it."
        return StageError("adapter", f"The adapter in {self.name} cannot be merged: {why}.", hint)

    def base(self, request: Export) -> Path:
        """A folder with the base alone, since transformers would apply an adapter that it finds."""
        if request.drop.base:
            found = Path(SNAPSHOT, request.drop.base)
        elif request.base and Path(request.base).is_absolute():
            require_trust(request.code, "A drop whose `base` lies outside the inbox")
            found = Path(request.base)
        else:
            found = self.folder
        if not (found / "config.json").exists():
            wanted = request.base or self.config.get("base_model_name_or_path") or "its base"
            raise StageError(
                "missing-part",
                f"{self.name} holds an adapter, and its base model ({wanted}) is not here.",
                'Put its folder into the inbox, and name it in onnxd.toml: base = "NAME". '
                "A folder elsewhere must be in security.readable.",
            )
        shutil.rmtree(links := Path(WORK, "base"), ignore_errors=True)
        links.mkdir()
        for file in (own for own in found.iterdir() if not own.name.startswith("adapter_")):
            (links / file.name).symlink_to(file.absolute())
            if file.suffix in (".json", ".txt", ".model") and not (ASSETS / file.name).exists():
                shutil.copyfile(file, ASSETS / file.name)
        return links

    def head(self, own: str) -> tuple[str, dict[str, Any]] | None:
        """The class to load the base as, and its arguments, if the adapter has another head."""
        kind = _HEADS.get(self.config.get("task_type") or "")
        last = (
            f"{_PREFIX}{name}.weight" for name in ("classifier.out_proj", "classifier", "score")
        )
        rows = next((len(self.weights[key]) for key in last if key in self.weights), None)
        if not kind or (not rows and own.endswith((kind, "LMHeadModel"))):
            return None
        return f"AutoModelFor{kind}", {"num_labels": rows} if rows else {}

    def holds(self, key: str) -> bool:
        return _PREFIX + key in self.weights

    def merge(self, model: Any, example: Example, notes: list[str]) -> Any:
        """The merged model must answer as the base with the adapter does."""
        with explained("adapter", f"The adapter in {self.name} does not load", "Check its base."):
            import peft

            config = peft.PeftConfig.from_pretrained(str(self.folder))
            if config.is_prompt_learning:
                raise self.refusal("it adds tokens, and changes no weights")
            tuned = peft.get_peft_model(model, config).eval()
            wanted = peft.get_peft_model_state_dict(tuned, save_embedding_layers=False)
            report = peft.set_peft_model_state_dict(tuned, dict(self.weights))
        wrong = {"missing": sorted(wanted.keys() - self.weights.keys())}
        wrong["unexpected"] = report.unexpected_keys
        if problems := [f"{kind}: {listed(keys, 3)}" for kind, keys in wrong.items() if keys]:
            message = f"The adapter in {self.name} does not fit its base: {'; '.join(problems)}."
            raise StageError("weights-mismatch", message, "Give the base that it was trained on.")
        before = Flat(tuned, example).run(example.arguments)
        try:
            merged = tuned.merge_and_unload(safe_merge=True)
        except Exception as error:
            raise self.refusal(brief(error)) from error
        after = Flat(merged, example).run(example.arguments)
        if (off := max(relative_error(before[n], after[n]) for n in before)) > _MERGE_ERROR:
            raise self.refusal(f"its answers then change by {off:.2g}")
        merged.config.architectures = [type(merged).__name__]
        merged.config.to_json_file(ASSETS / "config.json")  # The task is told from it.
        notes.append(f"Its {config.peft_type.value} adapter was merged into the base's weights.")
        return merged
