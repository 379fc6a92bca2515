"""Choose the reader for a drop's samples."""

import re
from collections.abc import Collection
from pathlib import Path

from onnxd.messages import SNAPSHOT, Preprocess, StageError, private
from onnxd.worker.errors import listed
from onnxd.worker.samples import arrays, images, rows, sounds, tables, text, text_files
from onnxd.worker.samples.batches import Samples
from onnxd.worker.samples.context import Context, has_tokenizer

TEXT = (".txt", *tables.SUFFIXES)
# A README under any such name, and other documents by their whole name: notice-1.txt is a sample.
_DOCUMENT = re.compile(
    r"(?i)((.*[-_ .])?read[-_ ]?me([-_ .].*)?\.(txt|md|rst)"
    r"|(read[-_ ]?me|licen[cs]e([-_.](mit|apache))?|copying|notice|changelog|citation)"
    r"(\.(txt|md|rst))?)"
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

    has_cells = any(re.search("float|string", port.type) for port in context.inputs)
    takes_rows = not has_tokenizer() and (has_cells or (context.table and context.table.has_names))
    if [port.type for port in context.inputs] == ["string"]:  # Free text, or else a category.
        takes_rows = not any(map(text_files.holds_text, files))
    archives = [file for file in files if file.suffix.lower() == ".npz"]
    if pictures := take(*images.SUFFIXES):
        return images.read_images(path, pictures, context, preprocess)
    if recordings := take(*sounds.SUFFIXES):
        return sounds.read_sounds(path, recordings, context)
    if takes_rows:
        sheets = take(*tables.SUFFIXES)
        if not sheets and not archives:
            sheets = take(".txt")
        if sheets:
            return rows.read_rows(sheets, context)
    elif texts := take(*TEXT):
        return text.read_text(texts, context)
    if len(archives) == 1:
        return arrays.read_arrays(take(".npz")[0], context)
    found = f", only {_kinds(files)}" if files else ""
    raise StageError(
        "samples",
        f"{context.name} holds no samples that onnxd can read{found}.",
        f"Put text or tables ({', '.join(TEXT)}), images, sound, or one .npz there.",
    )


def files_in(path: Path) -> list[Path]:
    """The files at or under `path`, except hidden ones and documents such as a README."""
    if not path.is_dir():
        return [path]
    files = []
    for entry in sorted(path.glob("[!.]*")):
        if entry.is_dir() or not _DOCUMENT.fullmatch(entry.name):
            files += files_in(entry)
    return files


def note_unread(context: Context, read: Collection[Path]) -> None:
    if unread := sorted({*files_in(Path(SNAPSHOT, context.path))} - {*read}):
        names = private(listed([file.name for file in unread], 3))
        context.notes.append(f"In {context.name}, {_kinds(unread)} went unread: {names}.")


def _kinds(files: Collection[Path]) -> str:
    """Such as "2 files (.xlsx)". An ending that is not a usual one may be part of a name."""
    suffixes = {file.suffix for file in files}
    endings = sorted(suffix for suffix in suffixes if re.fullmatch(r"\.[a-z0-9]{1,7}", suffix))
    count = "1 file" if len(files) == 1 else f"{len(files):,} files"
    return f"{count} ({listed(endings)})" if endings else count
