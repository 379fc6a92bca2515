"""Choose the reader for a drop's samples."""

import re
from collections.abc import Collection
from pathlib import Path

from onnxd.messages import SNAPSHOT, Preprocess, StageError, private
from onnxd.worker.errors import listed
from onnxd.worker.samples import arrays, images, numbers, tables, text
from onnxd.worker.samples.batches import Samples
from onnxd.worker.samples.context import Context, has_tokenizer

TEXT = (".txt", *tables.SUFFIXES)
_DOCUMENT = re.compile(
    r"(?i)(read[-_ ]?me|licen[cs]e|copying|notice|changelog|citation)([-_ .].*)?\.(txt|md|rst)"
    r"|read[-_ ]?me|licen[cs]e|copying|notice"
)


def read_samples(context: Context, preprocess: Preprocess) -> Samples:
    path = Path(SNAPSHOT, context.path)
    if path.is_file() and path.suffix.lower() not in TEXT:
        return arrays.read_arrays(path, context)
    files = files_in(path)

    def take(*suffixes: str) -> list[Path]:
        if chosen := [file for file in files if file.suffix.lower() in suffixes]:
            note_unread(context, chosen)
        return chosen

    takes_numbers = not has_tokenizer() and any("float" in port.type for port in context.inputs)
    archives = [file for file in files if file.suffix.lower() == ".npz"]
    if pictures := take(*images.SUFFIXES):
        return images.read_images(path, pictures, context, preprocess)
    if takes_numbers and (sheets := take(*tables.SUFFIXES) or ([] if archives else take(".txt"))):
        return numbers.read_numbers(sheets, context)
    if not takes_numbers and (texts := take(*TEXT)):
        return text.read_text(texts, context)
    if len(archives) == 1:
        return arrays.read_arrays(take(".npz")[0], context)
    found = f", only {_kinds(files)}" if files else ""
    raise StageError(
        "samples",
        f"{context.name} holds no samples that onnxd can read{found}.",
        f"Put text or tables ({', '.join(TEXT)}), images, or one .npz there.",
    )


def files_in(path: Path) -> list[Path]:
    """All but a README and its kin. A folder that `compare` is given may hold hidden files too."""
    if not path.is_dir():
        return [path]
    inside = (entry for entry in sorted(path.glob("[!.]*")) if not _DOCUMENT.fullmatch(entry.name))
    return [file for entry in inside for file in files_in(entry)]


def note_unread(context: Context, read: Collection[Path]) -> None:
    if unread := sorted({*files_in(Path(SNAPSHOT, context.path))} - {*read}):
        names = private(listed([file.name for file in unread], 3))
        context.notes.append(f"In {context.name}, {_kinds(unread)} went unread: {names}.")


def _kinds(files: Collection[Path]) -> str:
    """Such as "2 files (.xlsx)". An ending that is not a usual one may be part of a name."""
    endings = sorted({f.suffix for f in files if re.fullmatch(r"\.[a-z0-9]{1,7}", f.suffix)})
    count = "1 file" if len(files) == 1 else f"{len(files):,} files"
    return f"{count} ({listed(endings)})" if endings else count
