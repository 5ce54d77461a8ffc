# One image for head, data and GPU nodes. Build it from the repository root:
#   docker build -f cluster/Dockerfile -t stedit .
# torch's wheels bundle CUDA 13, so a GPU node needs only NVIDIA's driver, release 580 or later.
FROM python:3.14-bookworm

WORKDIR /opt/stedit
COPY Makefile .python-version constraints.txt ./
# KubeRay's probes call wget, which the base image includes. Ray's launcher needs rsync.
RUN make languages \
    && apt-get install --yes --no-install-recommends rsync \
    && rm -rf /var/lib/apt/lists/*

# The large wheels have a separate layer, which stays cached when the source changes.
RUN pip install --no-cache-dir --constraint constraints.txt torch torchvision boto3
COPY pyproject.toml README.md ./
COPY stedit stedit
RUN pip install --no-cache-dir --constraint constraints.txt '.[flux,perceptual]'
COPY jobs jobs
COPY benchmarks benchmarks
COPY cluster/aws_secrets.py cluster/

# GKE mounts the driver at /usr/local/nvidia, and does not add it to the loader's search path.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    PATH=$PATH:/usr/local/nvidia/bin \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    RAY_USAGE_STATS_ENABLED=0 \
    RAY_idle_worker_killing_time_threshold_ms=60000 \
    RAY_worker_niceness=0
