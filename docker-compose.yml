# `fedmend demo` across containers, on Postgres: `docker compose up`.
# The director prints the results. `docker compose down --volumes` clears them for another run.
name: fedmend

x-fedmend: &fedmend
  image: fedmend-demo
  pull_policy: never # The service `secrets` builds it.
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-site: &site
  <<: *fedmend
  environment: { FEDMEND_AGENT_HOME: /site, OMP_NUM_THREADS: "1" }
  command:
    - sh
    - -ec
    - |
      until [ -e /site/invitation ]; do sleep 1; done
      client_agent enroll /site/invitation
      exec client_agent run
  healthcheck: { test: [CMD, client_agent, check], interval: 60s, start_period: 120s }
  depends_on: { coordinator: { condition: service_healthy } }
  networks: [consortium]
  restart: on-failure

services:
  secrets:
    <<: *fedmend
    build: { context: ., dockerfile: deploy/Dockerfile, target: demo }
    pull_policy: build
    command:
      - sh
      - -ec
      - |
        umask 077
        [ -s /secrets/password ] || head -c 24 /dev/urandom | base64 > /secrets/password
        echo "*:*:*:fedmend:$$(cat /secrets/password)" > /secrets/pgpass
    volumes: ["secrets:/secrets"]
    network_mode: none

  postgres:
    image: postgres:17
    environment: { POSTGRES_USER: fedmend, POSTGRES_PASSWORD_FILE: /secrets/password }
    volumes: ["secrets:/secrets:ro", "database:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, fedmend]
      interval: 2s
      retries: 30
    depends_on: { secrets: { condition: service_completed_successfully } }
    networks: [storage]

  coordinator:
    <<: *fedmend
    command: [fedmend, serve, --listen, "0.0.0.0:7700", --address, "coordinator:7700"]
    environment:
      FEDMEND_DATABASE: postgresql://fedmend@postgres:5432/fedmend
      FEDMEND_STATE_DIR: /state
      FEDMEND_ACCESS: /state
      FEDMEND_DASHBOARD: 0.0.0.0:7780
      PGPASSFILE: /secrets/pgpass
    ports: ["127.0.0.1:7780:7780"]
    volumes: ["secrets:/secrets:ro", "state:/state"]
    healthcheck: { test: [CMD, fedmend, status], interval: 5s, start_period: 60s }
    depends_on: { postgres: { condition: service_healthy } }
    networks: [storage, consortium]
    restart: on-failure

  # Stands in for people: it hands each site its data and invitation, and simulates the reviewers.
  director:
    <<: *fedmend
    command: [fedmend, demo, --coordinator, /state, --sites, /sites]
    volumes:
      - state:/state:ro
      - site-0:/sites/site-0
      - site-1:/sites/site-1
      - site-2:/sites/site-2
      - site-3:/sites/site-3
      - site-4:/sites/site-4
      - site-5:/sites/site-5
      - site-6:/sites/site-6
      - site-7:/sites/site-7
    depends_on: { coordinator: { condition: service_healthy } }
    network_mode: service:coordinator

  site-0: { <<: *site, volumes: ["site-0:/site"] }
  site-1: { <<: *site, volumes: ["site-1:/site"] }
  site-2: { <<: *site, volumes: ["site-2:/site"] }
  site-3: { <<: *site, volumes: ["site-3:/site"] }
  site-4: { <<: *site, volumes: ["site-4:/site"] }
  site-5: { <<: *site, volumes: ["site-5:/site"] }
  site-6: { <<: *site, volumes: ["site-6:/site"] }
  site-7: # The unreliable one. Its agent is made to lie.
    <<: *site
    command:
      - sh
      - -ec
      - |
        until [ -e /site/invitation ]; do sleep 1; done
        exec python -m fedmend_workbench.demo.agents /site
    volumes: ["site-7:/site"]

networks:
  consortium:
  storage: { internal: true }

volumes:
  { secrets, database, state, site-0, site-1, site-2, site-3, site-4, site-5, site-6, site-7 }
