# The proxy. This image has not been built: the project's test machines have no Docker engine.
FROM python:3.13-slim
COPY pyproject.toml README.md LICENSE constraints.txt /src/
COPY middleware /src/middleware
RUN pip install --no-cache-dir -c /src/constraints.txt "/src[server,harmony,grpc,redis]" \
    && rm -r /src \
    && mkdir /opt/vocabulary
# The vocabulary goes inside, from its publisher, so that nothing is downloaded at run time.
ADD --chmod=644 --checksum=sha256:446a9538cb6c348e3516120d7c08b09f57c36495e2acfffe59a5bf8b0cfb1a2d \
    https://openaipublic.blob.core.windows.net/encodings/o200k_base.tiktoken /opt/vocabulary/
# It listens beyond loopback, so HARMONY_SSE_UPSTREAM_KEY needs HARMONY_SSE_CLIENT_KEY beside it.
ENV TIKTOKEN_ENCODINGS_BASE=/opt/vocabulary HARMONY_SSE_HOST=0.0.0.0
USER nobody
EXPOSE 8080
ENTRYPOINT ["harmony-sse", "serve"]
