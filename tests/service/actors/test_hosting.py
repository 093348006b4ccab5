from types import SimpleNamespace

import pytest

from kvtide.core.config import RankConfig
from kvtide.core.rank.scheduler import Rank
from kvtide.errors import InputError
from kvtide.memory.pool import Pool
from kvtide_service.actors.hosting import Hosted, load_engine
from kvtide_service.actors.rank import RankServer
from kvtide_service.settings.config import Settings
from simulated import LAYOUT


@pytest.mark.parametrize("engine", ["sglang", "my.module", "my module:load", ":load", "my:load:again"])
def test_an_engine_that_is_neither_ours_nor_a_factory_is_refused(engine):
    with pytest.raises(
        InputError, match=r"--engine cannot be .* transformers, vllm, checking, none or package\.module:factory"
    ):
        Settings.load({"model": "any", "engine": engine})


@pytest.mark.parametrize(("engine", "cause"), [("not_installed:load", "not_installed"), ("json:absent", "absent")])
def test_a_factory_that_cannot_be_imported_is_named_with_the_cause(engine, cause):
    with pytest.raises(InputError, match=f"cannot load --engine {engine}: .*{cause}"):
        load_engine(engine, "any", "fp32", "cpu")


def test_an_engine_that_raises_for_every_request_is_refused_at_start_up_with_the_cause():
    config = RankConfig(LAYOUT, 64 * LAYOUT.bytes_per_token)
    hosted = Hosted(SimpleNamespace(forward=lambda batch: 1 / 0), lambda effect: None, b"")
    with pytest.raises(InputError, match="cannot run one token: it raised ZeroDivisionError: division by zero"):
        RankServer(Rank(config, 1), Pool(LAYOUT, config.geometry.size_bytes, "cpu"), hosted)
