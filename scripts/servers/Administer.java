import java.util.*;
import org.apache.hadoop.hbase.*;
import org.apache.hadoop.hbase.client.*;
import org.apache.hadoop.hbase.security.access.*;

/** What the tests need of HBase's shell, which Maven may lack. It answers each line with "done". */
public class Administer {
  public static void main(String[] arguments) throws Throwable {
    try (Connection connection = ConnectionFactory.createConnection();
        Admin admin = connection.getAdmin()) {
      for (Scanner lines = new Scanner(System.in); lines.hasNextLine(); ) {
        String[] words = lines.nextLine().split(" ");
        switch (words[0]) {
          case "namespace" -> admin.createNamespace(NamespaceDescriptor.create(words[1]).build());
          case "grant" -> AccessControlClient.grant(
              connection, words[1], words[2], new Permission(words[3].getBytes()).getActions());
          case "split" -> split(admin, TableName.valueOf(words[1]));
          case "move" -> move(admin, TableName.valueOf(words[1]));
          case "gather" -> gather(admin, TableName.valueOf(words[1]), words[2]);
          case "compact" -> compact(admin, TableName.valueOf(words[1]));
          default -> throw new IllegalArgumentException(words[0]);
        }
        System.out.println("done");
      }
    }
  }

  static void split(Admin admin, TableName table) throws Exception {
    int before = admin.getRegions(table).size();
    admin.flush(table);
    admin.split(table);
    for (int waited = 0; admin.getRegions(table).size() <= before; waited++) {
      if (waited == 600) throw new IllegalStateException(table + " was not split");
      Thread.sleep(100);
    }
  }

  /** Each region goes to the server that does not have it. */
  static void move(Admin admin, TableName table) throws Exception {
    Map<RegionInfo, ServerName> targets = new HashMap<>();
    for (ServerName server : admin.getRegionServers()) {
      for (RegionInfo region : admin.getRegions(table)) {
        if (!admin.getRegions(server).contains(region)) targets.put(region, server);
      }
    }
    for (var each : targets.entrySet()) {
      admin.move(each.getKey().getEncodedNameAsBytes(), each.getValue());
    }
  }

  static void gather(Admin admin, TableName table, String host) throws Exception {
    ServerName server = admin.getRegionServers().stream()
        .filter(each -> each.getHostname().equals(host)).findAny().orElseThrow();
    for (RegionInfo region : admin.getRegions(table)) {
      admin.move(region.getEncodedNameAsBytes(), server);
    }
  }

  static void compact(Admin admin, TableName table) throws Exception {
    admin.flush(table);
    admin.majorCompact(table);
    do Thread.sleep(1000);
    while (admin.getCompactionState(table) != CompactionState.NONE);
  }
}
