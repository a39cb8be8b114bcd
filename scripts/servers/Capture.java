import com.sun.net.httpserver.HttpExchange;
import com.sun.net.httpserver.HttpServer;
import io.debezium.engine.ChangeEvent;
import io.debezium.engine.DebeziumEngine;
import io.debezium.engine.format.Json;
import java.net.InetAddress;
import java.net.InetSocketAddress;
import java.util.HashMap;
import java.util.Map;
import java.util.Properties;
import java.util.concurrent.ConcurrentHashMap;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.serialization.StringSerializer;

/**
 * PUT /NAME with a connector's properties starts an engine, and DELETE /NAME stops it. GET /NAME
 * gives the number of messages that it has sent, or its error. With `discard=true` it only counts.
 */
public class Capture {
  static final Map<String, DebeziumEngine<?>> engines = new HashMap<>();
  static final Map<String, Long> counts = new ConcurrentHashMap<>();
  static final Map<String, String> errors = new ConcurrentHashMap<>();
  static Map<String, Object> broker;

  public static void main(String[] arguments) throws Exception {
    broker = Map.of("bootstrap.servers", arguments[1]);
    var address = new InetSocketAddress(InetAddress.getLoopbackAddress(), Integer.parseInt(arguments[0]));
    var server = HttpServer.create(address, 0);
    server.createContext("/", Capture::answer);
    server.start();
  }

  static void answer(HttpExchange exchange) throws java.io.IOException {
    var name = exchange.getRequestURI().getPath().substring(1);
    try {
      if (exchange.getRequestMethod().equals("PUT")) {
        var properties = new Properties();
        properties.load(exchange.getRequestBody());
        start(name, properties);
      } else if (exchange.getRequestMethod().equals("DELETE")) {
        engines.remove(name).close();
      }
    } catch (RuntimeException error) {
      errors.putIfAbsent(name, error.toString());
    }
    var body = errors.getOrDefault(name, counts.getOrDefault(name, 0L).toString()).getBytes();
    exchange.sendResponseHeaders(errors.containsKey(name) ? 500 : 200, body.length);
    exchange.getResponseBody().write(body);
    exchange.close();
  }

  static void start(String name, Properties properties) {
    var producer = new KafkaProducer<>(broker, new StringSerializer(), new StringSerializer());
    var discards = properties.containsKey("discard");
    properties.setProperty("name", name);
    DebeziumEngine<ChangeEvent<String, String>> engine =
        DebeziumEngine.create(Json.class)
            .using(properties)
            .using(
                (succeeded, message, error) -> {
                  producer.close();
                  if (!succeeded) errors.put(name, message);
                })
            .notifying(
                (events, committer) -> {
                  for (var event : events) {
                    if (!discards) {
                      producer.send(new ProducerRecord<>(event.destination(), event.key(), event.value()));
                    }
                  }
                  producer.flush();
                  for (var event : events) committer.markProcessed(event);
                  committer.markBatchFinished();
                  counts.merge(name, (long) events.size(), Long::sum);
                })
            .build();
    engines.put(name, engine);
    new Thread(engine).start();
  }
}
