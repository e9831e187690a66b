# Three nodes with TLS and tokens, on one host. Needs Docker 26 or later, for volume subpaths.
#
#   docker compose -f deploy/compose.yaml up --detach
#   docker compose -f deploy/compose.yaml cp init:/etc/rescind/service .
name: rescind

x-node: &node
  image: rescind
  pull_policy: never
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  depends_on:
    init:
      condition: service_completed_successfully

services:
  # Makes the certificates and tokens once, and keeps them on later runs.
  init:
    image: rescind
    pull_policy: build
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    command: [init, "node1,node2,node3", --out, /etc/rescind]
    volumes:
      - settings:/etc/rescind

  # A node sees its own folder alone, and never the authority's key.
  node1:
    <<: *node
    ports: ["127.0.0.1:7450:7450", "127.0.0.1:7451:7451"]
    volumes:
      - data1:/var/lib/rescind
      - { type: volume, source: settings, target: /etc/rescind, read_only: true, volume: { subpath: node1 } }
  node2:
    <<: *node
    ports: ["127.0.0.1:7452:7450", "127.0.0.1:7453:7451"]
    volumes:
      - data2:/var/lib/rescind
      - { type: volume, source: settings, target: /etc/rescind, read_only: true, volume: { subpath: node2 } }
  node3:
    <<: *node
    ports: ["127.0.0.1:7454:7450", "127.0.0.1:7455:7451"]
    volumes:
      - data3:/var/lib/rescind
      - { type: volume, source: settings, target: /etc/rescind, read_only: true, volume: { subpath: node3 } }

volumes:
  settings:
  data1:
  data2:
  data3:
