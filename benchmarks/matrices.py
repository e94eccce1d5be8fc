"""The matrix that `--matrix` names: one of the grids, a file, or one from the SuiteSparse Matrix Collection."""

import http.client
import os
import re
import shutil
import tarfile
import tempfile
import urllib.error
import urllib.request
import zlib
from pathlib import Path

import torch

import tsolve
from tsolve._kernels.cuda.runtime.compiler import cache_folder

from .problems import GRIDS, Problem, laplacian

COLLECTION = "https://sparse.tamu.edu/MM"
KINDS = f"{', '.join(GRIDS)}, a Matrix Market file, or a SuiteSparse name such as Rothberg/cfd2"

_PATIENCE_IN_SECONDS = 30


def load(given: str, mirror: str, device: str) -> tuple[str, Problem]:
    """Its name and the problem, in double precision."""
    if given in GRIDS:
        return given, laplacian(given, torch.float64, device)
    if Path(given).is_file():
        name, path = Path(given).name.split(".mtx")[0], Path(given)
    elif re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", given) and not given.endswith((".mtx", ".gz", ".npz")):
        name, path = given, fetched(given, mirror)
    else:
        raise FileNotFoundError(f"there is no file {given}. --matrix takes {KINDS}")
    A = tsolve.io.read(path, device=device)
    if len(A.shape) != 2 or 0 in A.shape:
        raise ValueError(f"{path} holds no matrix with rows and columns: its shape is {tuple(A.shape)}")
    return name, Problem.of(tsolve.as_sparse(A))


def fetched(name: str, mirror: str) -> Path:
    """The file of Group/Name, which is downloaded once. It appears in the cache whole or not at all."""
    path, url = cache_folder() / "matrices" / f"{name}.mtx", f"{mirror.rstrip('/')}/{name}.tar.gz"
    if path.is_file():
        return path
    print(f"Downloading {url}", flush=True)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        archive, unpacked = Path(folder, "archive"), Path(folder, "matrix")
        _download(url, archive, name)
        try:
            with tarfile.open(archive, "r:gz") as members, unpacked.open("wb") as file:
                shutil.copyfileobj(members.extractfile(f"{path.stem}/{path.name}"), file)
        except (tarfile.TarError, KeyError, EOFError, zlib.error) as error:
            raise OSError(f"{url} is not a whole archive with {path.name} in it ({error})") from None
        os.replace(unpacked, path)
    return path


def _download(url: str, target: Path, name: str) -> None:
    try:
        with urllib.request.urlopen(url, timeout=_PATIENCE_IN_SECONDS) as response, target.open("wb") as file:
            shutil.copyfileobj(response, file)
    except (OSError, http.client.HTTPException) as error:
        if isinstance(error, urllib.error.HTTPError) and error.code == 404:
            raise FileNotFoundError(
                f"the collection has no matrix {name}. Names are Group/Name, and case matters"
            ) from None
        raise OSError(
            f"cannot download {url} ({getattr(error, 'reason', error)}). If this machine is offline, fetch and unpack "
            "it elsewhere, and give --matrix the .mtx file"
        ) from None
