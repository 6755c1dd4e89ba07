# Three replicas of the support service, on ports 8000 to 8002. This project's tests have not run it.
#
#   PASSWORD=$(openssl rand -hex 16) docker compose up --build
services:
  db:
    image: postgres:17
    environment:
      POSTGRES_USER: app
      POSTGRES_PASSWORD: ${PASSWORD:?}
    volumes: [data:/var/lib/postgresql/data]
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=app]
      interval: 1s
      retries: 60

  support:
    build: { context: ../.., dockerfile: examples/cluster/Dockerfile }
    environment:
      AGENTGPU_CLUSTER: postgresql://app:${PASSWORD:?}@db/app
    depends_on:
      db: { condition: service_healthy }
    deploy: { replicas: 3 }
    ports: ["127.0.0.1:8000-8002:8000"]
    stop_grace_period: 45s # The service lets running tools finish for 30 s.

volumes:
  data:
