# The built-in engine, on a CPU:
#   docker build -t fastdeploy-dp .
# The base image's vLLM, without the built-in engine:
#   docker build -t fastdeploy-dp --build-arg BASE=vllm/vllm-openai --build-arg SUPERVISOR_ONLY=1 .
# The base must be Debian or Ubuntu, with a python3 of 3.10 or later. See docs/platforms.md.
ARG BASE=python:3.12-slim
FROM ${BASE}

USER root
RUN apt-get update \
    && apt-get install -y --no-install-recommends libgomp1 \
    && (python3 -c "import ensurepip" || apt-get install -y --no-install-recommends python3-venv) \
    && rm -rf /var/lib/apt/lists/*

# An environment of its own, kept off PATH: the image's engine keeps its Python and its packages.
COPY pyproject.toml setup.py README.md /tmp/source/
COPY fastdeploy_dp /tmp/source/fastdeploy_dp
ARG SUPERVISOR_ONLY=0
ARG EXTRAS=runpod,sagemaker
RUN python3 -m venv /opt/fastdeploy-dp \
    && FD_DP_SUPERVISOR_ONLY="${SUPERVISOR_ONLY}" \
        /opt/fastdeploy-dp/bin/pip install --no-cache-dir "/tmp/source${EXTRAS:+[$EXTRAS]}" \
    && ln -s /opt/fastdeploy-dp/bin/fastdeploy-dp /usr/local/bin/fastdeploy-dp \
    && rm -rf /tmp/source

LABEL com.amazonaws.sagemaker.capabilities.accept-bind-to-port=true
EXPOSE 8000 8080
ENTRYPOINT ["fastdeploy-dp", "container"]
