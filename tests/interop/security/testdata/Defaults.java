import java.util.List;
import org.apache.kafka.common.config.ConfigDef;

/** Prints every default of a broker, or of all of Kafka's clients, as a .properties file. */
public class Defaults {
    public static void main(String[] args) {
        List<ConfigDef> definitions = args[0].equals("broker")
            ? List.of(kafka.server.KafkaConfig.configDef())
            : List.of(
                org.apache.kafka.clients.consumer.ConsumerConfig.configDef(),
                org.apache.kafka.clients.producer.ProducerConfig.configDef(),
                org.apache.kafka.clients.admin.AdminClientConfig.configDef());
        for (ConfigDef definition : definitions) {
            for (ConfigDef.ConfigKey key : definition.configKeys().values()) {
                if (key.hasDefault() && key.defaultValue != null && !key.internalConfig) {
                    System.out.println(key.name + "=" + ConfigDef.convertToString(key.defaultValue, key.type));
                }
            }
        }
    }
}
