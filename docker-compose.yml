# Airflow with CeleryExecutor, PostgreSQL, Redis and SeaweedFS. Run `make .env` first; see docs/deployment.md.
name: tracemill

x-seaweedfs: &seaweedfs
  AWS_ENDPOINT_URL: http://seaweedfs:8333
  AWS_ACCESS_KEY_ID: tracemill
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET:?run make .env}

x-environment: &environment
  AIRFLOW_HOME: /state/airflow
  AIRFLOW__CORE__DAGS_FOLDER: /dags
  AIRFLOW__CORE__EXECUTOR: CeleryExecutor
  AIRFLOW__CORE__LOAD_EXAMPLES: "False"
  AIRFLOW__CORE__TEST_CONNECTION: Enabled
  AIRFLOW__CORE__EXECUTION_API_SERVER_URL: http://api-server:8080/execution/
  AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_USERS: admin:admin
  AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE: /state/passwords.json
  AIRFLOW__CORE__FERNET_KEY: ${FERNET_KEY:?run make .env}
  AIRFLOW__API__SECRET_KEY: ${API_SECRET:?run make .env}
  AIRFLOW__API_AUTH__JWT_SECRET: ${JWT_SECRET:?run make .env}
  AIRFLOW__DATABASE__SQL_ALCHEMY_CONN: postgresql+psycopg2://airflow:${POSTGRES_PASSWORD:?run make .env}@postgres:5432/airflow
  AIRFLOW__CELERY__RESULT_BACKEND: db+postgresql+psycopg2://airflow:${POSTGRES_PASSWORD}@postgres:5432/airflow
  AIRFLOW__CELERY__BROKER_URL: redis://:${REDIS_PASSWORD:?run make .env}@redis:6379/0
  # Redis hands out a task again after this long, and a chunk can take many hours.
  AIRFLOW__CELERY_BROKER_TRANSPORT_OPTIONS__VISIBILITY_TIMEOUT: "604800"
  # Names of our own, so that the AWS variables of the shell that runs Compose change nothing.
  AWS_ENDPOINT_URL: ${S3_ENDPOINT_URL-http://seaweedfs:8333}  # set it empty for Amazon
  AWS_ACCESS_KEY_ID: ${S3_ACCESS_KEY_ID:-tracemill}
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET_ACCESS_KEY:-${S3_SECRET}}
  AWS_DEFAULT_REGION: ${S3_REGION:-us-east-1}
  AWS_EC2_METADATA_DISABLED: "true"
  HF_HOME: /state/huggingface
  HF_HUB_DISABLE_TELEMETRY: "1"
  HF_TOKEN: ${HF_TOKEN:-}
  TRACEMILL_HOME: /state/tracemill
  TRACEMILL_OUTPUT: ${S3_OUTPUT:-s3://datasets}

x-check: &check
  interval: 30s
  timeout: 30s
  retries: 5
  start_period: 5m  # the first success ends it

x-airflow: &airflow
  build: {context: ., target: airflow}
  environment: *environment
  volumes: ["./dags:/dags:ro"]
  init: true  # reaps what a stopped SGLang leaves behind
  restart: unless-stopped
  depends_on:
    setup: {condition: service_completed_successfully}

x-worker: &worker
  <<: *airflow
  healthcheck:
    <<: *check
    test: 'celery --app airflow.providers.celery.executors.celery_executor.app inspect ping -d "celery@$$(hostname)"'
  depends_on:
    api-server: {condition: service_healthy}

services:
  postgres:
    image: postgres:16.10-bookworm
    environment: {POSTGRES_USER: airflow, POSTGRES_DB: airflow, POSTGRES_PASSWORD: "${POSTGRES_PASSWORD}"}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck: {<<: *check, interval: 5s, test: [CMD, pg_isready, -h, 127.0.0.1, -U, airflow]}
    restart: unless-stopped

  redis:
    image: redis:7.2.11-bookworm
    user: redis
    command:  # the password goes to standard input, since every account can read a command line
      - sh
      - -ec
      - |
        exec redis-server - <<END
        requirepass "$$REDISCLI_AUTH"
        END
    environment: {REDISCLI_AUTH: "${REDIS_PASSWORD}"}
    volumes: ["redis:/data"]
    healthcheck: {<<: *check, interval: 5s, test: "redis-cli ping | grep -q PONG"}
    restart: unless-stopped

  # Beside S3, SeaweedFS opens a gRPC port that adds S3 accounts for anyone who asks. It can't be switched off, and on
  # Linux every account of the host can reach it. So it is made to demand a certificate that no client has.
  certificate:
    build: {context: ., target: airflow}
    command:
      - sh
      - -ec
      - |
        openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -subj /CN=seaweedfs \
          -keyout /state/grpc.pem -out /state/grpc.pem
        chmod 644 /state/grpc.pem
    volumes: ["certificate:/state"]

  seaweedfs:
    image: chrislusf/seaweedfs:4.18
    # Without master.port.grpc, its parts connect to the master twice, and a race can leave it spinning on two cores.
    command: [server, -s3, -ip=127.0.0.1, -s3.ip.bind=0.0.0.0, -s3.port.iceberg=0, -master.telemetry=false,
              -master.volumePreallocate=false, -master.port.grpc=19333]
    environment:
      AWS_ACCESS_KEY_ID: tracemill
      AWS_SECRET_ACCESS_KEY: ${S3_SECRET}
      WEED_GRPC_CA: &certificate /certificate/grpc.pem
      WEED_GRPC_S3_CERT: *certificate
      WEED_GRPC_S3_KEY: *certificate
    ports: ["127.0.0.1:8333:8333"]
    volumes: ["datasets:/data", "certificate:/certificate:ro"]
    healthcheck: {<<: *check, interval: 5s, test: [CMD, wget, -qO-, "http://127.0.0.1:8333/healthz"]}
    stop_grace_period: 45s
    restart: unless-stopped
    depends_on:
      certificate: {condition: service_completed_successfully}

  setup:  # the database's tables, and the bucket
    <<: *airflow
    command:
      - sh
      - -ec
      - |
        airflow db migrate
        python -c "
        import boto3
        s3 = boto3.client('s3')
        if 'datasets' not in [bucket['Name'] for bucket in s3.list_buckets().get('Buckets', [])]:
            s3.create_bucket(Bucket='datasets')"
    environment: {<<: [*seaweedfs, *environment], AWS_DEFAULT_REGION: us-east-1}
    restart: on-failure:5
    depends_on:
      postgres: {condition: service_healthy}
      redis: {condition: service_healthy}
      seaweedfs: {condition: service_healthy}

  api-server:
    <<: *airflow
    command:
      - sh
      - -ec
      - |
        printf '{"admin": "%s"}' "$$ADMIN_PASSWORD" > "$$AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE"
        exec airflow api-server
    environment: {<<: *environment, ADMIN_PASSWORD: "${ADMIN_PASSWORD:?run make .env}"}
    ports: ["127.0.0.1:8080:8080"]
    healthcheck:
      <<: *check
      interval: 10s
      # A string, because podman 4.3 splits the items of a list at their spaces.
      test: python -c "import urllib.request as u; u.urlopen('http://127.0.0.1:8080/api/v2/monitor/health')"

  scheduler:
    <<: *airflow
    command: [airflow, scheduler, --skip-serve-logs]
    healthcheck: {<<: *check, test: [CMD, airflow, jobs, check, --job-type, SchedulerJob, --local]}

  dag-processor:
    <<: *airflow
    command: [airflow, dag-processor]
    volumes: ["./dags:/dags:ro", "dag-processor:/state"]  # remembers the DAG of a recipe that has become broken
    healthcheck: {<<: *check, test: [CMD, airflow, jobs, check, --job-type, DagProcessorJob, --local]}

  worker:
    <<: *worker
    hostname: worker  # the API server fetches task logs by this name
    command: [airflow, celery, worker, --queues, default, --concurrency, "4"]
    volumes: ["./dags:/dags:ro", "worker:/state"]

  gpu-worker:
    <<: *worker
    profiles: [gpu]
    build:
      context: .
      target: gpu
      args: [SGLANG_TAG]  # the Dockerfile has the default
    hostname: gpu-worker
    command: [airflow, celery, worker, --queues, gpu, --concurrency, "4"]
    volumes: ["./dags:/dags:ro", "gpu-worker:/state"]
    environment: {<<: *environment, SGLANG_CACHE_DIR: /state/sglang}  # compiled kernels outlive the container
    shm_size: 32gb
    ulimits: {memlock: -1, stack: 67108864}  # as in SGLang's own Compose file; NCCL pins memory
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

volumes:
  postgres:
  redis:
  datasets:
  certificate:
  dag-processor:
  worker:
  gpu-worker:
