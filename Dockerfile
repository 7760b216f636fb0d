# One image for the head and the workers. torch's wheels bring CUDA; the host needs only NVIDIA's driver and toolkit.
FROM python:3.11-slim

# Triton and torch.compile need a compiler, the cluster launcher rsync and ssh, and KubeRay's probes wget.
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ openssh-client procps rsync wget \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /app
COPY pyproject.toml README.md LICENSE* ./
COPY graph graph
COPY stages stages
COPY stagegraph stagegraph
COPY configs configs
RUN pip install --no-cache-dir ".[postgres]" "ray[serve]==2.61.0" boto3 s3fs
COPY deploy/serve.yaml deploy/

ENV HF_HOME=/models XDG_DATA_HOME=/data RAY_USAGE_STATS_ENABLED=0 NVIDIA_DRIVER_CAPABILITIES=compute,utility
CMD ["serve", "run", "graph:app"]
