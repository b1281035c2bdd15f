"""Creates a topic, aborts one transaction, commits another, and reads in a group."""

import sys

from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer
from kafka.admin import NewTopic

servers = sys.argv[1].split(",")
admin = KafkaAdminClient(bootstrap_servers=servers)
admin.create_topics([NewTopic("t", 1, 3)])
admin.close()

producer = KafkaProducer(bootstrap_servers=servers, transactional_id="app", compression_type="gzip")
producer.init_transactions()
producer.begin_transaction()
producer.send("t", b"aborted").get()
producer.abort_transaction()
producer.begin_transaction()
producer.send("t", b"committed").get()
producer.commit_transaction()
producer.close()

consumer = KafkaConsumer(
    "t", bootstrap_servers=servers, group_id="g", auto_offset_reset="earliest", isolation_level="read_committed", enable_auto_commit=False
)
print(next(consumer).value.decode())
consumer.commit()
consumer.close()
