"""What the examples with a picture share: the flags --output and --device, and saving without overwriting."""

import argparse
import itertools
from collections.abc import Callable
from pathlib import Path

from matplotlib.figure import Figure


def at_least(lowest: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < lowest:
            raise argparse.ArgumentTypeError(f"must be at least {lowest}")
        return int(text)

    return integer


def png_file(text: str) -> Path:
    path = Path(text)
    if path.suffix.lower() != ".png" or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"must name a .png file in a folder that exists, got {path}")
    return path


def parser_for(description: str, picture: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=png_file, default=picture, help="the PNG; never overwritten")
    parser.add_argument("--device", default="cpu", help="such as cpu or cuda")
    return parser


def save(figure: Figure, path: Path) -> None:
    """To the path itself or, if that is taken, to the first free one of name-2.png, name-3.png, ..."""
    numbered = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
    free = next(name for name in itertools.chain([path], numbered) if not name.exists())
    figure.savefig(free)
    print(f"Saved the picture to {free.resolve()}")
