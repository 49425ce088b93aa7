# In a checkout, or in the directory that `python -m webly.cluster DIRECTORY` writes:
#   docker build -f cluster/Dockerfile -t YOUR-REGISTRY/webly:0.3.0 .
# One image serves CPU and GPU nodes: PyTorch's Linux wheel brings its own libraries, of CUDA 13.
# The GPU nodes need NVIDIA's driver 580 or later.
FROM python:3.14-slim

# KubeRay's probes use wget. Ray's cluster launcher needs the rest.
RUN apt-get update && apt-get install -y --no-install-recommends wget openssh-client rsync && rm -rf /var/lib/apt/lists/*
COPY pyproject.toml constraints.txt README.md /opt/webly/
COPY cluster /opt/webly/cluster
COPY jobs /opt/webly/jobs
COPY pipeline /opt/webly/pipeline
COPY webly /opt/webly/webly
RUN pip install --no-cache-dir --constraint /opt/webly/constraints.txt /opt/webly boto3

RUN useradd --create-home ray
USER ray
WORKDIR /home/ray
# The launcher reads HOME from the image to place the token, and its GPU runtime shows only the devices named here.
ENV HOME=/home/ray RAY_USAGE_STATS_ENABLED=0 NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
# Between the passes of training, Ray would otherwise stop its idle readers.
ENV RAY_idle_worker_killing_time_threshold_ms=60000
