import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.util.Properties;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.StreamsBuilder;
import org.apache.kafka.streams.kstream.Materialized;
import org.apache.kafka.streams.state.Stores;

/**
 * Counts the values of topic PREFIXwords into PREFIXcounts, exactly once. Each line of its input ends the application so far, and
 * starts another: the prefix, the bootstrap servers and an empty state directory, separated by tabs.
 */
public class Tally {
    public static void main(String[] args) throws IOException {
        BufferedReader input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        KafkaStreams running = null;
        for (String line = input.readLine(); line != null; line = input.readLine()) {
            if (running != null) {
                running.close(Duration.ZERO); // Its cluster may be gone.
            }
            String[] fields = line.split("\t");
            running = start(fields[0], fields[1], fields[2]);
        }
    }

    private static KafkaStreams start(String prefix, String servers, String stateDir) {
        Properties settings = new Properties();
        settings.put("application.id", prefix + "tally");
        settings.put("bootstrap.servers", servers);
        settings.put("state.dir", stateDir);
        settings.put("processing.guarantee", "exactly_once_v2");
        settings.put("repartition.purge.interval.ms", "1000");
        settings.put("default.key.serde", Serdes.StringSerde.class);
        settings.put("default.value.serde", Serdes.StringSerde.class);

        StreamsBuilder builder = new StreamsBuilder();
        builder.<String, String>stream(prefix + "words")
            .groupBy((String key, String word) -> word)
            .count(Materialized.<String, Long>as(Stores.inMemoryKeyValueStore("totals")).withCachingDisabled())
            .toStream()
            .mapValues((Long count) -> count.toString())
            .to(prefix + "counts");
        KafkaStreams streams = new KafkaStreams(builder.build(), settings);
        streams.start();
        return streams;
    }
}
