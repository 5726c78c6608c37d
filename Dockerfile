# docker build -t inkstream .                          runs on a GPU, or without one
# docker build -t inkstream --build-arg CUDA=12.6 .    for an NVIDIA driver older than 580
# docker build -t inkstream --build-arg DEVICE=cpu .   far smaller, for the CPU only
ARG DEVICE=cuda

FROM python:3.12-slim-trixie AS base
ENV PATH=/opt/venv/bin:$PATH

FROM base AS dependencies
ARG DEVICE
ARG CUDA=13.0
# PyPI's torch is the one for CUDA 13.0.
RUN case "$DEVICE-$CUDA" in \
        cuda-13.0) ;; \
        cuda-12.6) export PIP_INDEX_URL=https://download.pytorch.org/whl/cu126 ;; \
        cpu-*) export PIP_INDEX_URL=https://download.pytorch.org/whl/cpu ;; \
        *) echo "DEVICE must be cuda or cpu, and CUDA 13.0 or 12.6" >&2; exit 1 ;; \
    esac \
    && python -m venv /opt/venv \
    && pip install --no-cache-dir torch==2.13.0
WORKDIR /source
COPY pyproject.toml ./
RUN python -c "import tomllib; \
print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" \
        > requirements.txt \
    && pip install --no-cache-dir -r requirements.txt

# Installed apart, so that a change to the source leaves the layer of dependencies as it is.
FROM dependencies AS application
COPY README.md LICENSE ./
COPY model model
COPY server server
COPY cli cli
RUN pip install --no-cache-dir --no-deps --root /application .

FROM base AS runtime-cpu

FROM base AS runtime-cuda
# Triton compiles its launcher on first use. Debian keeps no old versions that could be pinned.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
# GKE mounts the driver's libraries in this folder, and does not tell the loader.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64

# One of the two stages above, which hadolint takes for an image without a tag.
# hadolint ignore=DL3006
FROM runtime-${DEVICE}
RUN useradd --uid 10001 --no-log-init --home-dir /cache inkstream \
    && install -d -o inkstream -g inkstream /cache
COPY --from=dependencies /opt/venv /opt/venv
COPY --from=application /application/opt/venv /opt/venv
ENV XDG_CACHE_HOME=/cache \
    HF_HOME=/cache/huggingface \
    TRITON_CACHE_DIR=/cache/triton \
    INKSTREAM_CPU_FALLBACK=off \
    INKSTREAM_HOST=0.0.0.0 \
    INKSTREAM_PORT=8000
USER 10001
VOLUME /cache
EXPOSE 8000
# A first start downloads the model and compiles the kernels.
HEALTHCHECK --start-period=10m CMD ["python", "-c", "import http.client, os; \
server = http.client.HTTPConnection('127.0.0.1', int(os.environ['INKSTREAM_PORT'])); \
server.request('GET', '/health'); \
raise SystemExit(server.getresponse().status != 200)"]
ENTRYPOINT ["inkstream", "serve"]
