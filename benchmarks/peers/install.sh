#!/bin/bash
# Install a peer's official wheel into .venv-PEER, on a CPU build of torch and without its GPU packages.
#
#     benchmarks/peers/install.sh vllm|sglang|routed
#
# A newer version goes into .venv-PEER/newest, for PYTHONPATH to lay over that one. `routed` is vllm-router,
# and LMCache in .venv-routed/lmcache, to lay over .venv-vllm.
set -euo pipefail
cd "$(dirname "$0")/../.."

peer=${1:-}
case $peer in
vllm) version=0.33.0 newest=(vllm==0.36.0) ;;
sglang) version=0.5.23 newest=(sglang==1.0.1 'meteorjson<4') ;;
routed) ;;
*) echo "the peer is '$peer'. Name vllm, sglang or routed." >&2; exit 2 ;;
esac

python3 -m venv ".venv-$peer"
install() { ".venv-$peer/bin/pip" install --quiet --no-compile --no-warn-conflicts "$@"; }
if [ "$peer" = routed ]; then
    install vllm-router==0.2.0
    install --no-deps --upgrade --target .venv-routed/lmcache lmcache==0.5.7.post1 aiofile aiofiles caio nvtx \
        opentelemetry-exporter-prometheus redis sortedcontainers
    exit
fi

install --constraint constraints.txt torch
install --no-deps "$peer==$version"
install --no-deps --upgrade --target ".venv-$peer/newest" "${newest[@]}"

if [ "$peer" = sglang ]; then
    # What its cache code and its server import. The wheel's own list is mostly kernels.
    install transformers==5.19.0 compressed-tensors==0.18.0 openai==2.8.0 apache-tvm-ffi==0.1.11 aiohttp dill einops \
        fastapi gguf IPython msgspec ninja numpy orjson packaging partial_json_parser pillow prometheus-client psutil \
        pybase64 pydantic pyzmq requests sentencepiece setproctitle tiktoken triton uvicorn uvloop xxhash \
        blake3 jsonschema python-multipart openai-harmony
    install --no-deps xgrammar
else
    declared=$(sed -n '/extra ==/d; s/^Requires-Dist: //p' .venv-vllm/lib/*/site-packages/vllm-*.dist-info/METADATA)
    kernels='torch|pynvvideo|flashinfer|tilelang|nvidia|nvtx|fastsafetensors|instanttensor|quack|tokenspeed|humming|triton|cuda'
    install --requirement <(grep -Eiv "^($kernels|apache-tvm|xgrammar)" <<<"$declared") apache-tvm-ffi==0.1.11
    install --no-deps --requirement <(grep '^xgrammar' <<<"$declared")
    install --no-deps nixl==1.5.1 nixl-cu12==1.5.1  # for NixlConnector
    # Its interpreter runs the V2 model runner's kernels. It lies apart, since vLLM chooses V2 wherever it finds Triton.
    install --no-deps --upgrade --constraint constraints.txt --target .venv-vllm/triton triton
fi
