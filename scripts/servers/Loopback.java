import java.lang.reflect.Field;
import java.net.InetAddress;

/**
 * Makes "any address" mean 127.0.0.1. Beam's job server, YARN's shuffle and its application masters
 * have no setting for that, and would let the whole network run code here.
 */
public class Loopback {
  public static void premain(String arguments) throws ReflectiveOperationException {
    Field impl = InetAddress.class.getDeclaredField("impl");
    impl.setAccessible(true);
    Object addresses = impl.get(null);
    Field any = addresses.getClass().getDeclaredField("anyLocalAddress");
    any.setAccessible(true);
    any.set(addresses, InetAddress.getLoopbackAddress());
  }
}
