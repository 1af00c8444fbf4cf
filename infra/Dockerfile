# From the repository's root:
#   docker build -f infra/Dockerfile -t crossfuse:cpu .
#   docker build -f infra/Dockerfile -t crossfuse:cuda --build-arg REQUIREMENTS=cuda .
# torch's wheels bring their own CUDA libraries, so one base serves both.
FROM python:3.11-slim-bookworm

# Ray's VM launcher needs rsync and ssh, and KubeRay's probes may use wget. Triton,
# torch.compile and the fused CIN need the compilers, and NCCL's InfiniBand the verbs libraries.
RUN apt-get update \
    && apt-get install -y --no-install-recommends \
        openssh-client rsync wget gcc g++ libibverbs1 ibverbs-providers \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 --shell /bin/bash crossfuse

WORKDIR /opt/crossfuse
ARG REQUIREMENTS=cpu
COPY pyproject.toml README.md LICENSE ./
COPY infra/setup.sh infra/
COPY infra/requirements infra/requirements
COPY infra/pkg infra/pkg
RUN PIP_NO_CACHE_DIR=1 infra/setup.sh
COPY models models
COPY pipeline pipeline
COPY jobs jobs

# Ray's launchers use login shells, which would reset PATH.
RUN echo 'PATH=/opt/crossfuse/.venv/bin:$PATH' > /etc/profile.d/crossfuse.sh
# `ray up` mounts the token under the image's HOME, and takes /root if it has none.
ENV HOME=/home/crossfuse \
    PATH=/opt/crossfuse/.venv/bin:$PATH \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_worker_niceness=0 \
    MLFLOW_DISABLE_TELEMETRY=true
USER 1000
WORKDIR /home/crossfuse
CMD ["crossfuse", "doctor"]
