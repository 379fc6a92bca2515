"""Keep what comes from samples out of the outbox, which everyone may read.

A message marks such text with `private`. The database, the logs and the commands show it whole.
Whatever writes to the outbox or tells the hook passes it through `public` first.
"""

import re
from pathlib import Path

# In a snapshot, the samples of `submit --samples`. No drop has a hidden folder to clash with it.
GIVEN_SAMPLES = ".given/"
WITHHELD = "[withheld]"
# The closing mark is missing where a message has been cut short.
_MARKED = re.compile("⟦[^⟧]*⟧?")
_SAMPLE_FOLDER = re.compile(rf"(?i)(.*?(?:^|[/.])samples/|{re.escape(GIVEN_SAMPLES)})(.+)")


def private(text: object) -> str:
    return f"⟦{re.sub('[⟦⟧]', '', str(text))}⟧"


def public(text: str) -> str:
    return _MARKED.sub(WITHHELD, text)


def sample_name(path: str | Path) -> str:
    """A sample file's path in the snapshot, with the part that its owner chose marked private."""
    if not (match := _SAMPLE_FOLDER.fullmatch(str(path))):
        return str(path)
    return match[1].removeprefix(GIVEN_SAMPLES) + private(match[2])
