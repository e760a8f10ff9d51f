# The proxy. This image has not been built: the project's test machines have no Docker engine.
FROM python:3.13-slim
COPY pyproject.toml README.md LICENSE constraints.txt tests/support/vocabulary.py /src/
COPY middleware /src/middleware
# The vocabulary goes inside, so that nothing is downloaded at run time.
RUN pip install --no-cache-dir -c /src/constraints.txt "/src[server,harmony,grpc]" \
    && python /src/vocabulary.py /opt/vocabulary \
    && rm -r /src
ENV TIKTOKEN_ENCODINGS_BASE=/opt/vocabulary HARMONY_SSE_HOST=0.0.0.0
USER nobody
EXPOSE 8080
ENTRYPOINT ["harmony-sse", "serve"]
