"""One Kafka broker that is its own controller."""

from pathlib import Path

from . import certificates
from .java import java, resolve
from .process import HOST, Process

BROKER = Process("kafka", "broker", 9092)
PROCESSES = (BROKER,)

SETTINGS = f"""\
process.roles=broker,controller
node.id=1
controller.quorum.voters=1@{HOST}:9093
controller.listener.names=CONTROLLER
listeners=PLAINTEXT://{HOST}:{BROKER.port},CONTROLLER://{HOST}:9093,SASL_PLAINTEXT://{HOST}:9094,\\
  SSL://localhost:9095
listener.security.protocol.map=CONTROLLER:PLAINTEXT,\\
  PLAINTEXT:PLAINTEXT,SASL_PLAINTEXT:SASL_PLAINTEXT,SSL:SSL
ssl.keystore.type=PKCS12
ssl.keystore.location={certificates.FOLDER}/server.p12
ssl.keystore.password={certificates.PASSWORD}
sasl.enabled.mechanisms=PLAIN
listener.name.sasl_plaintext.plain.sasl.jaas.config=\\
  org.apache.kafka.common.security.plain.PlainLoginModule required user_test="not-a-secret";
log.dirs=data
num.partitions=4
group.initial.rebalance.delay.ms=0
offsets.topic.num.partitions=1
offsets.topic.replication.factor=1
transaction.state.log.num.partitions=1
transaction.state.log.replication.factor=1
transaction.state.log.min.isr=1
"""


FORMAT = (
    "kafka.tools.StorageTool",
    "format",
    "-t",
    "tidemill-test-cluster0",
    "-c",
    "server.properties",
)


def jars() -> Path:
    certificates.make()  # which the settings name
    return resolve("kafka", "org.apache.kafka:kafka_2.13:4.3.1", "org.slf4j:slf4j-simple:1.7.36")


def start() -> None:
    home = BROKER.folder
    (home / "server.properties").write_text(SETTINGS)
    if not (home / "data").exists():
        BROKER.prepare(java(home, jars(), "256m", *FORMAT))
    BROKER.start(java(home, jars(), "512m", "kafka.Kafka", "server.properties"))
