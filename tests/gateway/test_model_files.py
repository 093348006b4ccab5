"""--chat-template, as people save it."""

import asyncio

import pytest

from gateway.bodies import HELLO
from kvtide.errors import InputError
from kvtide_proto.v1 import coordinator_pb2 as pb
from kvtide_service.gateway.model_files import ModelFiles
from kvtide_service.gateway.served import ServedModels
from kvtide_service.settings.gateway import GatewaySettings
from tiny_tokenizers import save_chat_tokenizer


@pytest.fixture
def load(tmp_path):
    async def load(data, engine=""):
        (path := tmp_path / "template.jinja").write_bytes(data)
        files = ModelFiles(GatewaySettings(chat_template=path))
        model = pb.Description(tokenizer_source=str(save_chat_tokenizer(tmp_path)), engine=engine, engines=["an"])
        (served := ServedModels()).update([model])
        return await files.load(served, model)

    return lambda *arguments: asyncio.run(load(*arguments))


@pytest.mark.parametrize(("engine", "start"), [("", ""), ("vllm", "\ufeff")])
def test_a_template_from_windows_gives_the_engines_text_and_hosted_ranks_no_byte_order_mark(load, engine, start):
    prompts = load("\ufeffSay:\r\n{{ messages[0].content }}\r\n".encode(), engine)
    assert prompts.template.render({"messages": HELLO}) == f"{start}Say:\nHello"


@pytest.mark.parametrize(("data", "cause"), [(b"\n", "is empty"), ("{{ 1 }}".encode("utf-16"), "is not UTF-8")])
def test_a_file_that_holds_no_template_stops_the_gateway(load, data, cause):
    with pytest.raises(InputError, match=cause):
        load(data)


def test_a_syntax_error_is_logged_with_its_line(load, caplog):
    load(b"Say:\n{% for m in messages }")
    assert "not valid Jinja" in caplog.text and "line 2" in caplog.text
