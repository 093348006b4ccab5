from functools import cache

import pytest
from triton.runtime.interpreter import InterpretedFunction, _patch_lang
from triton.runtime.jit import JITFunction

from transfer.rig import LAZY, Rig

interpreted = cache(InterpretedFunction)


def call_from_a_kernel(function, *args, **kwargs):
    patches = _patch_lang(function.fn)
    try:
        return interpreted(function.fn).rewrite()(*args, **kwargs)
    finally:
        patches.restore()


@pytest.fixture
def interpreter(monkeypatch):
    """What TRITON_INTERPRET=1 makes of every kernel, but for this test alone."""
    monkeypatch.setattr(JITFunction, "run", lambda kernel, *args, **kwargs: interpreted(kernel.fn).run(*args, **kwargs))
    monkeypatch.setattr(JITFunction, "__call__", call_from_a_kernel)


@pytest.fixture
def make_rig(request, monkeypatch):  # so that a rig is closed before the patches are undone
    def make(kind, shapes=((3, 576),), **options):
        if kind in LAZY:
            request.getfixturevalue("interpreter")
        rig = Rig(kind, shapes, **options)
        request.addfinalizer(rig.close)
        return rig

    return make
