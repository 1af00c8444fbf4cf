# MLflow on PostgreSQL, and an S3 store with a bucket called crossfuse, for one machine.
# It refuses to start until the three secrets are set; docs/deployment.md says how.
name: crossfuse

x-s3-keys: &s3-keys
  AWS_ACCESS_KEY_ID: ${AWS_ACCESS_KEY_ID:?choose a key id for the object store}
  AWS_SECRET_ACCESS_KEY: ${AWS_SECRET_ACCESS_KEY:?choose a secret key for the object store}

x-image: &image
  build:
    context: ../..
    dockerfile: infra/Dockerfile

services:
  postgres:
    image: postgres:18
    restart: unless-stopped
    environment:
      POSTGRES_USER: mlflow
      POSTGRES_PASSWORD: &password ${POSTGRES_PASSWORD:?choose a password for the database}
    volumes:
      - postgres:/var/lib/postgresql
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=mlflow]
      interval: 2s
      retries: 30

  s3:
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    # Its other ports ask for no key, so they listen inside the container only.
    command:
      - server
      - -ip=127.0.0.1
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port.iceberg=0
      - -master.telemetry=false
      # Without the gRPC port, 4.18 reconnects to itself for ever, on a whole core.
      - -master.peers=127.0.0.1:9333.19333
    environment: *s3-keys
    ports:
      - 127.0.0.1:8333:8333
    volumes:
      - s3:/data

  bucket:
    <<: *image
    restart: on-failure
    command:
      - python
      - -c
      - >-
        from pyarrow.fs import S3FileSystem;
        S3FileSystem(region="us-east-1", endpoint_override="http://s3:8333",
        allow_bucket_creation=True).create_dir("crossfuse")
    environment: *s3-keys
    depends_on: [s3]

  mlflow:
    <<: *image
    restart: unless-stopped
    command:
      - mlflow
      - server
      - --host=0.0.0.0
      - --backend-store-uri=postgresql+psycopg2://mlflow@postgres/mlflow
      - --default-artifact-root=s3://crossfuse/artifacts
      - --no-serve-artifacts
      # MLflow refuses a request for any other name.
      - --allowed-hosts=localhost:*,127.0.0.1:*,${MLFLOW_HOSTS:-mlflow:5000}
    environment:
      <<: *s3-keys
      AWS_ENDPOINT_URL: http://s3:8333
      PGPASSWORD: *password
    ports:
      - 127.0.0.1:5000:5000
    depends_on:
      postgres: {condition: service_healthy}
      s3: {condition: service_started}

volumes:
  postgres:
  s3:
