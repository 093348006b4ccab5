"""The tokenizer that a client's prompts are taken to come from."""

from kvtide_proto.v1 import coordinator_pb2 as pb


class KnownTokenizer:
    """The one that `describe` gave last, or else that of the first service that answered a request.

    Every prompt names it, so a service that has come back with another refuses the prompt and does not misread it.
    """

    def __init__(self) -> None:
        self._identity = ""

    def learn(self, response: object) -> None:
        if isinstance(response, pb.Description) or not self._identity:
            self._identity = getattr(response, "tokenizer", "") or self._identity

    def name_in(self, request: object) -> None:
        prompt: pb.Prompt | None = getattr(request, "prompt", None)
        if prompt is not None and not prompt.tokenizer:
            prompt.tokenizer = self._identity
