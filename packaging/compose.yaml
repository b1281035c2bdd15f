# Three nodes, for trying a cluster on one machine: docker compose -f packaging/compose.yaml up --build
# Clients on the host use 127.0.0.1:19092, 29092 and 39092; other containers use node-1:9092 and so on.
name: kmirror

x-node: &node
  build:
    context: ..
    dockerfile: packaging/Dockerfile
  restart: on-failure
  stop_grace_period: 1m
  configs: [server.properties]
  healthcheck:
    test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:9404/readyz"]
    interval: 5s

services:
  node-1:
    <<: *node
    command:
      - serve
      - /server.properties
      - --override=node.id=1
      - --override=advertised.listeners=INTERNAL://node-1:9092,HOST://127.0.0.1:19092
    ports: ["127.0.0.1:19092:9094", "127.0.0.1:19404:9404"]
    volumes: ["node-1:/var/lib/kmirror"]
  node-2:
    <<: *node
    command:
      - serve
      - /server.properties
      - --override=node.id=2
      - --override=advertised.listeners=INTERNAL://node-2:9092,HOST://127.0.0.1:29092
    ports: ["127.0.0.1:29092:9094", "127.0.0.1:29404:9404"]
    volumes: ["node-2:/var/lib/kmirror"]
  node-3:
    <<: *node
    command:
      - serve
      - /server.properties
      - --override=node.id=3
      - --override=advertised.listeners=INTERNAL://node-3:9092,HOST://127.0.0.1:39092
    ports: ["127.0.0.1:39092:9094", "127.0.0.1:39404:9404"]
    volumes: ["node-3:/var/lib/kmirror"]

configs:
  server.properties:
    content: |
      listeners=INTERNAL://0.0.0.0:9092,CONTROLLER://0.0.0.0:9093,HOST://0.0.0.0:9094
      listener.security.protocol.map=INTERNAL:PLAINTEXT,CONTROLLER:PLAINTEXT,HOST:PLAINTEXT
      inter.broker.listener.name=INTERNAL
      controller.listener.names=CONTROLLER
      controller.quorum.voters=1@node-1:9093,2@node-2:9093,3@node-3:9093
      default.replication.factor=3
      min.insync.replicas=2
      metrics.listener=0.0.0.0:9404

volumes:
  node-1:
  node-2:
  node-3:
