"""The scripts that a drop's code may import, and the files that it may read, told from its text."""

import posixpath

from onnxd.inbox import references
from onnxd.inbox.listing import Listing
from onnxd.messages import CUSTOM_GENERATE, HUB_WEIGHTS


def imported_by(listing: Listing, roots: list[str], scripts: list[str]) -> set[str]:
    """The scripts that `roots` may import, directly or not: those whose names they mention."""
    if not scripts:
        return set()
    found, words = list(roots), set[str]()
    for path in found:  # The list grows as the loop runs.
        words |= references.words(listing, path)
        # A package may import its modules without naming them. The drop's own folder is none.
        is_package = path.endswith("/__init__.py") and "/" in posixpath.dirname(path)
        for script in scripts:
            module = posixpath.basename(script.removesuffix(".py").removesuffix("/__init__"))
            is_in_package = is_package and script.startswith(f"{posixpath.dirname(path)}/")
            if (module in words or is_in_package) and script not in found:
                found.append(script)
    return set(found) - set(roots)


def mentioned_names(listing: Listing, scripts: set[str]) -> set[str]:
    return {name for script in scripts for name in references.quoted_names(listing, script)}


def of_hub_folder(listing: Listing, folder: str) -> set[str]:
    """The scripts that its auto_map may name, the files that those mention, and its generate()."""
    files = [f"{folder}/{name}" for name, is_file in listing.entries(folder).items() if is_file]
    configs = [
        path
        for path in files
        if path.endswith("config.json") and "auto_map" in references.words(listing, path)
    ]
    scripts = imported_by(listing, configs, [path for path in files if path.endswith(".py")])
    names = [name for name in mentioned_names(listing, scripts) if not HUB_WEIGHTS.match(name)]
    paths = (f"{folder}/{name}" for name in (*names, CUSTOM_GENERATE))
    return scripts | {path for path in paths if path in listing.files}


def has_definition(listing: Listing, folder: str) -> bool:
    """A model.py is one, unless it is only there for auto_map."""
    script = f"{folder}/model.py"
    if script in of_hub_folder(listing, folder):
        modules = (name.replace(".", "/") for name in references.star_imports(listing, script))
        starred = (f"{folder}/{path}{end}" for path in modules for end in (".py", "/__init__.py"))
        return any(references.mentions_build_model(listing, path) for path in (script, *starred))
    return script in listing.files
