# One hospital's agent. docs/deploying.md says how to enrol it.
name: fedmend-agent

services:
  agent:
    image: fedmend
    build:
      context: ../..
      dockerfile: deploy/Dockerfile
    command: [client_agent, run]
    environment:
      FEDMEND_AGENT_HOME: /site
      # The home directory is read-only.
      XDG_CACHE_HOME: /site/cache
      HF_HOME: /site/cache/huggingface
    volumes:
      - site:/site
      - type: bind
        source: ${RECORDS:?set RECORDS to the directory that holds the data}
        target: /records
        read_only: true
    restart: unless-stopped
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: [no-new-privileges]

volumes:
  site:
