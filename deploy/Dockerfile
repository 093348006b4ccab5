# From the repository's root: docker build -f deploy/Dockerfile -t kvtide .
# BASE is any Debian or Ubuntu image with Python 3.11 or later and its venv module. torch brings its own CUDA.
ARG BASE=python:3.12-slim
FROM ${BASE}

# On a GPU, Triton compiles a small launcher at run time, which needs these and Python's headers. A CPU needs none.
ARG PACKAGES="gcc libc6-dev"
RUN apt-get update -q && apt-get install -qy --no-install-recommends ${PACKAGES} && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home kvtide

# Such as the index or the folder that has a CPU build of torch.
ARG PIP_OPTIONS=""
# kvtide's extras, with commas: nixl, otel, store, vllm. vLLM needs other versions of torch and numpy than those in constraints.txt.
ARG EXTRA=""
ENV PATH=/opt/kvtide/bin:${PATH}
RUN --mount=type=bind,target=/src \
    case ",${EXTRA}," in *,vllm,*) set -- ;; *) set -- -c /src/constraints.txt ;; esac \
    && python3 -m venv /opt/kvtide && pip install --no-cache-dir ${PIP_OPTIONS} "$@" "/src${EXTRA:+[${EXTRA}]}"

# torch asks for the user's name, and a platform may run the image under a number that has none.
ENV USER=kvtide HOME=/home/kvtide
USER 10001
WORKDIR /home/kvtide
ENTRYPOINT ["kvtide"]
