import java.util.List;
import java.util.Properties;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.StreamsBuilder;
import org.apache.kafka.streams.kstream.Materialized;
import org.apache.kafka.streams.state.Stores;

/**
 * Counts the words of topic "lines" into topic "counts", exactly once. Arguments: bootstrap servers, state directory, replicas,
 * and then any settings as key=value.
 */
public class WordCount {
    public static void main(String[] args) {
        var settings = new Properties();
        settings.put("application.id", "word-count");
        settings.put("bootstrap.servers", args[0]);
        settings.put("state.dir", args[1]);
        settings.put("processing.guarantee", "exactly_once_v2");
        settings.put("replication.factor", args[2]);
        settings.put("statestore.cache.max.bytes", "0");
        settings.put("repartition.purge.interval.ms", "100");
        settings.put("consumer.group.instance.id", "only"); // A second run takes over at once.
        settings.put("default.key.serde", Serdes.StringSerde.class);
        settings.put("default.value.serde", Serdes.StringSerde.class);
        for (int i = 3; i < args.length; i++) {
            String[] setting = args[i].split("=", 2);
            settings.put(setting[0], setting[1]);
        }

        var builder = new StreamsBuilder();
        builder.<String, String>stream("lines")
            .flatMapValues(line -> List.of(line.split(" ")))
            .groupBy((key, word) -> word)
            .count(Materialized.as(Stores.inMemoryKeyValueStore("totals")))
            .toStream()
            .mapValues(count -> count.toString())
            .to("counts");
        new KafkaStreams(builder.build(), settings).start();
    }
}
