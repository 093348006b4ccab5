import pytest
from triton.runtime.interpreter import InterpretedFunction

from kvtide.transfer import kernels
from transfer.rig import LAZY, Rig


@pytest.fixture
def make_rig(monkeypatch):
    rigs = []

    def make(kind, shapes=((3, 576),), **options):
        if kind in LAZY:
            # What TRITON_INTERPRET=1 makes of a kernel, but for this test alone.
            monkeypatch.setattr(kernels, "move_units", InterpretedFunction(kernels.move_units.fn))
        rigs.append(Rig(kind, shapes, **options))
        return rigs[-1]

    yield make
    for rig in rigs:
        rig.close()
