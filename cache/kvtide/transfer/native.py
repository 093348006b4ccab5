"""Builds `fragments.c` for this machine on first use, so that the package needs no build step and no binary."""

import ctypes
import logging
import subprocess
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

log = logging.getLogger(__name__)

CopyPages = Callable[[int, int, int, int, int, int, int], None]


@cache
def build_copy_pages(compiler: str = "cc") -> CopyPages | None:
    """The C function `copy_pages`, which runs without the GIL, or None where it cannot be built."""
    source = Path(__file__).with_name("fragments.c")
    try:
        with tempfile.TemporaryDirectory(prefix="kvtide-") as folder:
            library = Path(folder, "fragments.so")
            command = [compiler, "-O2", "-march=native", "-shared", "-fPIC", str(source), "-o", str(library)]
            subprocess.run(command, check=True, capture_output=True, timeout=60)
            function = ctypes.CDLL(str(library)).copy_pages
    except (OSError, subprocess.SubprocessError) as error:
        log.warning("CPU copies will use numpy, at about half the speed, for want of a working C compiler: %s", error)
        return None
    function.argtypes = [ctypes.c_void_p] * 2 + [ctypes.c_int64] * 5
    function.restype = None
    return function
