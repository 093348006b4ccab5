"""The tokenizer that a client's prompts are taken to come from."""

from kvtide_proto.v1 import coordinator_pb2 as pb


class KnownTokenizer:
    """For each model, the one that `describe` gave last, or else that of the first answer to a request.

    Every prompt names it, so it goes to no rank that has another and would misread it.
    """

    def __init__(self) -> None:
        self._identities: dict[str, str] = {}  # by the model's name as calls give it, which may be empty
        self._hosted = ""  # of the one model that a multiplexed stream serves

    def learn(self, response: object, request: object = None) -> None:
        if not (identity := getattr(response, "tokenizer", "")):
            return
        if isinstance(response, pb.Description):
            self._identities |= dict.fromkeys([getattr(request, "model", ""), response.served_name], identity)
            self._hosted = identity if response.hosted else ""
        elif isinstance(request, pb.AdmitRequest):
            self._identities.setdefault(request.prompt.model, identity)
        else:
            self._hosted = self._hosted or identity

    def name_in(self, request: object) -> None:
        prompt: pb.Prompt | None = getattr(request, "prompt", None)
        if prompt is not None and not prompt.tokenizer:
            prompt.tokenizer = self._hosted or self._identities.get(prompt.model, "")
