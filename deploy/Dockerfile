# One image for the coordinator and for agents. From the repository's root:
#   docker build --file deploy/Dockerfile --tag fedmend .
FROM python:3.15-slim AS build
RUN python -m venv /opt/fedmend
ENV PATH=/opt/fedmend/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_CONSTRAINT=/source/constraints.txt
WORKDIR /source
COPY constraints.txt .
# PyPI's torch carries CUDA, which takes several gigabytes.
RUN pip install --no-deps --index-url https://download.pytorch.org/whl/cpu torch
COPY . .
ARG EXTRAS=dicom,encoders,postgres,volumes
RUN pip install ".[$EXTRAS]"

# Before 3.51.3, SQLite can corrupt a WAL database that two processes write. Debian's is older.
FROM mambaorg/micromamba:2 AS sqlite
RUN micromamba create --yes --prefix /tmp/sqlite --channel conda-forge libsqlite=3.54.1

FROM python:3.15-slim AS base
COPY --from=sqlite /tmp/sqlite/lib/libsqlite3.so.0 /usr/local/lib/
RUN echo /usr/local/lib > /etc/ld.so.conf.d/00-local.conf && ldconfig \
    && python -c "import sqlite3; assert sqlite3.sqlite_version_info >= (3, 51, 3)"
RUN useradd --uid 10001 --create-home fedmend && install -d -o fedmend /state /site
COPY --from=build /opt/fedmend /opt/fedmend
ENV PATH=/opt/fedmend/bin:$PATH PYTHONUNBUFFERED=1
WORKDIR /home/fedmend

# For docker-compose.yml: a new volume takes its owner from the directory that it is mounted on.
FROM base AS demo
RUN install -d -o fedmend /secrets $(seq -f /sites/site-%g 0 7)
USER 10001

FROM base
USER 10001
CMD ["fedmend", "--help"]
