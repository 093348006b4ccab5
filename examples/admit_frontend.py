"""A frontend for /v1/completions that asks kvtide when each request may start, and on which vLLM instance.

    python examples/admit_frontend.py HuggingFaceTB/SmolLM2-135M-Instruct --kvtide 127.0.0.1:50051 --port 8080

docs/connectors.md says how to start the instances. It has no authentication of its own, so it listens on loopback.
"""

import argparse
import asyncio
import hmac
import os
import random
from contextlib import AsyncExitStack, suppress

import openai
import uvicorn
from starlette.applications import Starlette
from starlette.responses import JSONResponse, StreamingResponse
from starlette.routing import Route
from transformers import AutoTokenizer

from kvtide_service import AsyncClient, InvalidRequest, KVTideError, Overloaded, Unavailable


class Frontend:
    def __init__(self, model, address):
        self.tokenizer, self.kv = AutoTokenizer.from_pretrained(model), AsyncClient(address)
        self.engines = {}  # by address: all that a lease has ever named
        self.secret = os.urandom(32)

    async def complete(self, request):
        async with AsyncExitStack() as stack:
            try:
                body = await request.json()
                if isinstance(body["prompt"], str):
                    body["prompt"] = self.tokenizer.encode(body["prompt"])
                engine, headers = await self.place(body, stack)
                call = engine.completions.with_streaming_response.create
                answer = await stack.enter_async_context(
                    call(model=body.get("model"), prompt=body["prompt"], extra_body=body, extra_headers=headers)
                )
            except openai.APIStatusError as error:
                return JSONResponse({"error": error.body}, error.status_code)
            except (InvalidRequest, ValueError, KeyError, TypeError) as error:
                return JSONResponse({"error": {"message": f"bad request: {error}"}}, 400)
            except (KVTideError, openai.APIConnectionError) as error:
                return JSONResponse({"error": {"message": str(error)}}, 429 if isinstance(error, Overloaded) else 503)
            return StreamingResponse(
                relay(answer, stack.pop_all()), headers={"Content-Type": answer.headers["Content-Type"]}
            )

    async def place(self, body, stack):
        """Wait for a lease, and keep it until `stack` closes. Without kvtide, any engine will do."""
        try:
            lease = await self.kv.admit(body["prompt"], body.get("max_tokens") or 16, salt=body.get("cache_salt"))
        except Unavailable:
            if not self.engines:
                raise
            # Without a lease's salt the KV would be the operator's, so it is kept to this frontend and this salt.
            body["cache_salt"] = hmac.digest(self.secret, repr(body.get("cache_salt")).encode(), "sha256").hex()
            return random.choice(list(self.engines.values())), {}
        body["cache_salt"] = lease.cache_salt or None  # it tells the engine's connector whose request this is
        stack.push_async_callback(self.release, lease, asyncio.create_task(self.renew(lease)))
        if lease.address not in self.engines:
            key = os.environ.get("VLLM_API_KEY", "none")
            self.engines[lease.address] = openai.AsyncOpenAI(base_url=f"{lease.address}/v1", api_key=key)
        return self.engines[lease.address], {"X-data-parallel-rank": str(lease.dp_rank)}

    async def renew(self, lease):
        with suppress(KVTideError):  # the request goes on, and the engine still reports it
            while True:
                await asyncio.sleep(lease.expires_in_s / 2)
                lease = await self.kv.renew(lease)

    async def release(self, lease, renewing):
        renewing.cancel()
        with suppress(KVTideError):
            await self.kv.release(lease)


async def relay(answer, stack):
    try:
        async for piece in answer.iter_bytes():
            yield piece
    finally:
        await asyncio.shield(stack.aclose())  # also when the caller has hung up


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="for its tokenizer")
    parser.add_argument("--kvtide", default="127.0.0.1:50051")
    parser.add_argument("--port", type=int, default=8080)
    arguments = parser.parse_args()
    frontend = Frontend(arguments.model, arguments.kvtide)
    uvicorn.run(Starlette(routes=[Route("/v1/completions", frontend.complete, methods=["POST"])]), port=arguments.port)
