# Both targets install the locked environment that the tests run in. The dependencies have a layer of their own, so
# that a change to tracemill or to a recipe doesn't install them again.

ARG SGLANG_TAG=v1.0.1
ARG SYNC="--frozen --no-dev --no-editable --no-cache --extra celery --extra math"

FROM python:3.11.14-slim-bookworm AS airflow
ARG SYNC
RUN apt-get update && apt-get install -y --no-install-recommends openssh-client && rm -r /var/lib/apt/lists \
    && pip install --no-cache-dir uv==0.13.15 \
    && useradd --create-home --uid 50000 tracemill \
    && install -d -o tracemill /state
WORKDIR /opt/tracemill
COPY pyproject.toml uv.lock ./
RUN uv sync $SYNC --no-install-project
COPY . .
RUN uv sync $SYNC
ENV PATH=/opt/tracemill/.venv/bin:$PATH
USER tracemill

# SGLang keeps the image's own Python, and the worker gets an environment apart from it.
FROM lmsysorg/sglang:${SGLANG_TAG} AS gpu
ARG SYNC
WORKDIR /opt/tracemill
COPY pyproject.toml uv.lock ./
RUN python3 -m pip install --no-cache-dir --target /opt/uv uv==0.13.15 \
    && /opt/uv/bin/uv sync $SYNC --no-install-project \
    && printf '#!/bin/sh\nPATH="%s" exec python3 "$@"\n' "$PATH" > /usr/local/bin/sglang-python \
    && chmod +x /usr/local/bin/sglang-python
COPY . .
RUN /opt/uv/bin/uv sync $SYNC
ENV PATH=/opt/tracemill/.venv/bin:$PATH TRACEMILL_SGLANG_PYTHON=/usr/local/bin/sglang-python
ENTRYPOINT []
