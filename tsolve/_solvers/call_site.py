"""A warning names the user's line, even if it comes from the backward pass and from another thread."""

import os
import sys
import warnings
from pathlib import Path
from types import FrameType

import torch

_LIBRARIES = tuple(f"{folder}{os.sep}" for folder in (Path(__file__).parents[1], Path(torch.__file__).parent))


class CallSite:
    """The innermost line that is running outside tsolve and torch."""

    def __init__(self) -> None:
        frame: FrameType = sys._getframe()
        while frame.f_back is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
            frame = frame.f_back
        self._file, self._line, self._scope = frame.f_code.co_filename, frame.f_lineno, frame.f_globals

    def warn(self, message: str, category: type[Warning]) -> None:
        module, seen = self._scope.get("__name__", "<string>"), self._scope.setdefault("__warningregistry__", {})
        warnings.warn_explicit(message, category, self._file, self._line, module, seen)
