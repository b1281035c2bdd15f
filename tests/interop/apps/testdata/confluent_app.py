"""Creates a topic, aborts one transaction, commits another, and reads in a group of each protocol."""

import sys

from confluent_kafka import Consumer, Producer
from confluent_kafka.admin import AdminClient, NewTopic

common = {"bootstrap.servers": sys.argv[1]}
admin = AdminClient(common)
admin.create_topics([NewTopic("t", 1, 3)])["t"].result()

producer = Producer({**common, "transactional.id": "app", "compression.type": "zstd"})
producer.init_transactions()
producer.begin_transaction()
producer.produce("t", b"aborted")
producer.flush()
producer.abort_transaction()
producer.begin_transaction()
producer.produce("t", b"committed")
producer.commit_transaction()

for group, protocol in (("g", "classic"), ("g2", "consumer")):
    consumer = Consumer({**common, "group.id": group, "group.protocol": protocol, "auto.offset.reset": "earliest"})
    consumer.subscribe(["t"])
    message = None
    while message is None or message.error():
        message = consumer.poll(1)
    print(message.value().decode())
    consumer.commit(message, asynchronous=False)
    consumer.close()
