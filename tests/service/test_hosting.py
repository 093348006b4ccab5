import pytest

from kvtide.errors import InputError
from kvtide_service.actors.hosting import load_engine
from kvtide_service.config import Settings


@pytest.mark.parametrize("engine", ["vllm", "my.module", "my module:load", ":load", "my:load:again"])
def test_an_engine_that_is_neither_ours_nor_a_factory_is_refused(engine):
    with pytest.raises(
        InputError, match=r"--engine cannot be .* transformers, checking, none or package\.module:factory"
    ):
        Settings.load({"model": "any", "engine": engine})


@pytest.mark.parametrize(("engine", "cause"), [("not_installed:load", "not_installed"), ("json:absent", "absent")])
def test_a_factory_that_cannot_be_imported_is_named_with_the_cause(engine, cause):
    with pytest.raises(InputError, match=f"cannot load --engine {engine}: .*{cause}"):
        load_engine(engine, "any", "fp32", "cpu")
