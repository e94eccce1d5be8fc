"""Files that appear whole or not at all."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def create(path: Path, *, overwrite: bool) -> Iterator[BinaryIO]:
    """A draft beside `path`, which takes its place if the block ends without an exception."""
    if not overwrite and os.path.lexists(path):
        raise FileExistsError(errno.EEXIST, "File exists (pass overwrite=True to replace it)", str(path))
    path = path.resolve()  # A symbolic link stays a link.
    if not path.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "No such directory", str(path.parent))
    draft = path.with_name(f".tsolve-{os.urandom(8).hex()}.tmp")
    try:
        with draft.open("xb") as file:
            if path.exists():
                shutil.copymode(path, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        if not overwrite:
            path.touch(exist_ok=False)  # Fails if someone else has taken the name in the meantime.
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
