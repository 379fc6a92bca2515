"""Choose the reader for a drop's samples."""

from pathlib import Path

from onnxd.messages import SNAPSHOT, Preprocess, StageError
from onnxd.worker.samples import arrays, images, numbers, tables, text
from onnxd.worker.samples.batches import Samples
from onnxd.worker.samples.context import Context, has_tokenizer

TEXT = (".txt", *tables.SUFFIXES)


def read_samples(context: Context, preprocess: Preprocess) -> Samples:
    path = Path(SNAPSHOT, context.name)
    if path.is_file() and path.suffix.lower() not in TEXT:
        return arrays.read_arrays(path, context)
    files = files_in(path)

    def ending(*suffixes: str) -> list[Path]:
        return [file for file in files if file.suffix.lower() in suffixes]

    takes_numbers = not has_tokenizer() and any("float" in port.type for port in context.inputs)
    if pictures := ending(*images.SUFFIXES):
        return images.read_images(path, pictures, context, preprocess)
    if ending(*tables.SUFFIXES) and takes_numbers:
        return numbers.read_numbers(ending(*tables.SUFFIXES), context)
    if ending(*TEXT):
        return text.read_text(ending(*TEXT), context)
    if len(archives := ending(".npz")) == 1:
        return arrays.read_arrays(archives[0], context)
    raise StageError(
        "samples",
        f"{context.name} holds no samples that onnxd can read.",
        f"Put text or tables ({', '.join(TEXT)}), images, or one .npz there.",
    )


def files_in(path: Path) -> list[Path]:
    """A snapshot has no links or hidden files, but a folder that `compare` is given may."""
    inside = sorted(path.glob("[!.]*"))
    return [file for own in inside for file in files_in(own)] if path.is_dir() else [path]
