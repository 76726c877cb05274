# From the repository's root: docker build -f deploy/Dockerfile -t inferlog:0.3.0 .
FROM python:3.11.13-slim-bookworm AS build
# Add gcs or azure for those stores; "" gives a smaller image without tables, the gRPC proxy and Dask.
ARG EXTRAS="[tables,grpc,dask]"
COPY . /source
RUN python -m venv /opt/inferlog \
    && /opt/inferlog/bin/pip install --no-cache-dir -c /source/constraints.txt "/source${EXTRAS}"

FROM python:3.11.13-slim-bookworm
RUN useradd --uid 10001 --no-create-home --home-dir /tmp inferlog \
    && install -d -o inferlog -m 700 /var/spool/inferlog
COPY --from=build /opt/inferlog /opt/inferlog
ENV PATH=/opt/inferlog/bin:$PATH
# A number, so that Kubernetes can check runAsNonRoot.
USER 10001
ENTRYPOINT ["inferlog"]
CMD ["worker"]
