# Both targets install the locked environment that the tests run in.

ARG SGLANG_TAG=v1.0.1

FROM python:3.11.14-slim-bookworm AS airflow
RUN apt-get update && apt-get install -y --no-install-recommends openssh-client && rm -r /var/lib/apt/lists \
    && pip install --no-cache-dir uv==0.13.15 \
    && useradd --create-home --uid 50000 tracemill \
    && install -d -o tracemill /state
WORKDIR /opt/tracemill
COPY . .
RUN uv sync --frozen --no-dev --no-editable --no-cache --extra celery --extra math
ENV PATH=/opt/tracemill/.venv/bin:$PATH
USER tracemill

# SGLang keeps the image's own Python, and the worker gets an environment apart from it.
FROM lmsysorg/sglang:${SGLANG_TAG} AS gpu
WORKDIR /opt/tracemill
COPY . .
RUN python3 -m pip install --no-cache-dir --target /opt/uv uv==0.13.15 \
    && /opt/uv/bin/uv sync --frozen --no-dev --no-editable --no-cache --extra celery --extra math \
    && printf '#!/bin/sh\nPATH="%s" exec python3 "$@"\n' "$PATH" > /usr/local/bin/sglang-python \
    && chmod +x /usr/local/bin/sglang-python
ENV PATH=/opt/tracemill/.venv/bin:$PATH TRACEMILL_SGLANG_PYTHON=/usr/local/bin/sglang-python
ENTRYPOINT []
