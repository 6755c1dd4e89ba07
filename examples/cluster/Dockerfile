# The support service of examples/python/service. Run `./dev wheel` first, and build from the repository's root.
# This project's tests have not built it.
FROM python:3.11-slim-bookworm
RUN apt-get update && apt-get install -y --no-install-recommends libpq5 && rm -r /var/lib/apt/lists
COPY build/wheel/*.whl /wheel/
RUN pip install --no-cache-dir /wheel/*.whl fastapi sse-starlette uvicorn
COPY examples/python/service /service
WORKDIR /service
USER nobody
CMD ["uvicorn", "app:app", "--host", "0.0.0.0", "--timeout-graceful-shutdown", "5"]
