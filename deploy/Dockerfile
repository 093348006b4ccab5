# From the repository's root: docker build -f deploy/Dockerfile -t kvtide .
# BASE is any Debian or Ubuntu image with Python 3.11 or later and its venv module. torch brings its own CUDA.
ARG BASE=python:3.12-slim
FROM ${BASE}

# On a GPU, Triton compiles a small launcher at run time, which needs these and Python's headers. For CPUs, set it to "".
ARG PACKAGES="gcc libc6-dev"
RUN apt-get update -q && apt-get install -qy --no-install-recommends ${PACKAGES} && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home kvtide

# More options for pip, such as --find-links with a CPU build of torch. The default torch brings several GB of CUDA.
ARG PIP_OPTIONS=""
# kvtide's extras, separated by commas: nixl, otel, store, vllm. vLLM brings its own versions of torch and numpy, so
# constraints.txt is then skipped. It compiles some kernels at run time: add g++ to PACKAGES, and if that is not enough,
# use a BASE that has the CUDA toolkit.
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
