// Creates a topic, aborts one transaction, commits another, and reads in a group.
const { CompressionTypes, Kafka, logLevel } = require("kafkajs");

async function main() {
  const kafka = new Kafka({ brokers: process.argv[2].split(","), logLevel: logLevel.NOTHING, retry: { retries: 20, maxRetryTime: 2000 } });
  const admin = kafka.admin();
  await admin.connect();
  await admin.createTopics({ topics: [{ topic: "t", numPartitions: 1, replicationFactor: 3 }], waitForLeaders: false, timeout: 60000 });
  await admin.disconnect();

  const producer = kafka.producer({ transactionalId: "app", idempotent: true, maxInFlightRequests: 1, allowAutoTopicCreation: false });
  await producer.connect();
  for (const value of ["aborted", "committed"]) {
    const transaction = await producer.transaction();
    await transaction.send({ topic: "t", compression: CompressionTypes.GZIP, messages: [{ value }] });
    await (value === "aborted" ? transaction.abort() : transaction.commit());
  }
  await producer.disconnect();

  const consumer = kafka.consumer({ groupId: "g", maxWaitTimeInMs: 100 });
  await consumer.connect();
  await consumer.subscribe({ topics: ["t"], fromBeginning: true });
  const message = await new Promise((resolve) => consumer.run({ autoCommit: false, eachMessage: async (e) => resolve(e.message) }));
  console.log(message.value.toString());
  await consumer.commitOffsets([{ topic: "t", partition: 0, offset: String(Number(message.offset) + 1) }]);
  await consumer.disconnect();
}

main().catch((error) => {
  console.error(error);
  process.exit(1);
});
