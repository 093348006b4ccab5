import pytest
from pydantic import ValidationError

from kvtide.core.protocol.request import MAX_STOP_TOKENS
from kvtide_service.gateway.chat import Chat
from kvtide_service.gateway.errors import ApiError
from kvtide_service.gateway.hosted.options import PlainOptions, read_options
from kvtide_service.gateway.request import COMPLETIONS
from kvtide_service.gateway.responses import Response

BAD = [None] * 50


@pytest.mark.parametrize(
    ("model", "body"),
    [
        (Chat, {"messages": BAD, "tools": BAD, "documents": [dict.fromkeys(map(str, range(50))), *BAD]}),
        (Chat, {"messages": [{"role": "user", "content": BAD, "tool_calls": BAD}]}),
        (Response, {"input": [{"content": BAD}, *BAD], "tools": BAD}),
        (PlainOptions, {"stop": BAD, "stop_token_ids": BAD}),
    ],
)
def test_a_list_of_bad_items_makes_one_error(model, body):
    with pytest.raises(ValidationError) as refusal:
        model.model_validate(body)
    assert refusal.value.error_count() <= 3


def test_too_many_stop_tokens_are_refused_before_each_choice_copies_them():
    with pytest.raises(ApiError, match=f"stop_token_ids: .* at most {MAX_STOP_TOKENS}"):
        read_options(COMPLETIONS, {"stop_token_ids": list(range(MAX_STOP_TOKENS + 1))})
