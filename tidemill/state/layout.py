"""The stored format: every row key and cell name, and what each cell holds.

No other module spells a key or slices one by offsets. docs/reference/format.md is written from the
declarations here, with their docstrings. Numbers in keys are big-endian, so that they sort.
"""

import msgspec

from tidemill.model.change import VERSION_BYTES
from tidemill.state.keys import HASH, REST, Cell, Keyspace, Parts
from tidemill.state.values import (
    LETTERS,
    Alert,
    Call,
    Checkpoint,
    Difference,
    Drift,
    DumpNote,
    Entry,
    Expired,
    FanOut,
    FilePosition,
    Heartbeat,
    Item,
    Letter,
    LogMark,
    Pause,
    Plan,
    Release,
    Report,
    Round,
    Sending,
    Silence,
    Stall,
    Trace,
    TraceRequest,
    Verified,
    Watermark,
)

FORMAT = "2"
OPENS = "1", "2"
"""The formats that this code reads. `format1` says how the first differs."""

# The tables. Output tables have their own names, and `rows.RowCodec` spells their rows.
STATE_TABLE, SETS_TABLE, QUEUE_TABLE = "{}.state", "{}.sets", "queue.{}"
OWNERS_TABLE = "tidemill.owners"

# Parts of names.

PREFIX = slice(1 + HASH)
"""Begins all the keys of one mirror, one index or one kind of link."""
STAMP = Parts(generation=2, version=VERSION_BYTES)
"""Names a mirror's cell. A version is an epoch (2), a position (8, 8, 4) and a run (8). In
a source with several upstreams, the position's first two bytes are a hash of the upstream's name.
"""
RUN_FIRST_BYTE = -8
"""The index of the run's first byte: zero if a dump loaded the row, since a run is a ticket."""
CHILD = Parts(key=REST, stamp=2 + VERSION_BYTES)
"""Names an index's cell: a child's key, and the stamp of that copy of it."""
TICKETED = Parts(subject=REST, ticket=8)
"""Names a cell of which the highest ticket counts: a claim, a window's result, a group's part."""
MEMBER = Keyspace[bytes](b"m", root=12, ticket=8)
"""Names one root's share of a group, by a hash of its key."""
BRANCH = Keyspace[bytes](b"c", digit=1, ticket=8)
"""Names the summary of one child of a group's node."""
SUMMARY = Parts(tag=4, packed=REST)
"""The value of both: a digest of the group's definition, and the partial aggregates."""
NODE = Parts(table=1 + HASH, period=8, key_hash=16, digits=REST)
"""The key of a `GROUP` row. Each digit leads one level down from the top of the group's tree."""
SPLIT = b"split"
"""Marks a node whose members have moved to its children."""
BLOCK_CELL = Keyspace[bytes](b"b", time=8)
"""Names a block of a fold's periods. All of a fold's times count from 8,030 years before 1970."""
MARK = Keyspace[bytes](b"d", time=8, nonce=8)
"""Says that a key's events have changed at this time, and have yet to be folded."""
PLACED = Parts(row=REST, time=8)
"""What a root claims in a fold, or in a window over a table: the row of its `MEMBER`."""
TIMED_ROOT = Parts(time=8, root=REST)
"""A member of a `LINK` of a read with `as_of`."""
TIMER_CELL = Parts(shard=1, root=REST)
"""Names a timer's cell. A rule on absence has a root there, and a fold a key."""
OWED = Parts(since_ns=8, nonce=8)
"""Names a fan-out, or a key in an outbox, by the time of the oldest change that it serves."""
DATED = Parts(end=8, row=REST)
"""Names a row of a variable or a rule by the end of its window."""
LOG = Parts(partition=1, since=6, nonce=6)
"""Names what one writer has added to one partition of a queue."""

# The state table.

JOB = Keyspace[bytes](b"job")
"""The cells of the next section."""
MIRROR = Keyspace[bytes](b"m", source=HASH, key=REST)
"""A cell for each `STAMP`: a packed record, some of its fields, or nothing for a delete."""
INDEX = Keyspace[bytes](b"c", source_and_fields=HASH, parent=REST)
"""A cell for each `CHILD`, with a copy of its mirror cell."""
TOKEN = Keyspace(b"t", Cell(b"ticket", bytes), mirror=6, bucket=1)
"""The ticket at which a looked-up row in this bucket last changed."""
CLAIM = Keyspace[bytes](b"o", table=HASH, root=REST)
"""A `TICKETED` cell with the keys of the rows, or the groups, that a root gave."""
GROUP = Keyspace[bytes](b"g", table=HASH, node=REST)
"""`MEMBER`, `BRANCH` and `SPLIT` cells, for each `NODE`."""
WINDOW = Keyspace(b"w", Cell(b"e", bytes), name=HASH, shard=1, end=8, chunk=REST)
"""With a chunk, some packed events of one period. Without, `TICKETED` results of one window.
The chunk of a window over a table is one byte, and has a `MEMBER` cell for each of its rows.
"""
FOLD_HEAD = Keyspace[bytes](b"F", fold=HASH, shard=1, key=REST)
"""An empty `BLOCK_CELL` for each block of periods that a fold's key has events in, and `MARK`s."""
FOLD_BLOCK = Keyspace[bytes](b"B", fold=HASH, key=REST, period=8)
"""An empty cell for the start (8) of each such period in the block."""
FOLD_EVENTS = Keyspace[bytes](b"E", fold=HASH, key=REST, period=8)
"""A `MEMBER` cell for each event of one period: a `SUMMARY`, or nothing once it has gone."""
CHECKPOINT = Keyspace(b"K", Cell(b"", Checkpoint, msgspec.msgpack), fold=HASH, key=REST, period=8)
"""`TICKETED` cells, which are also the claims on the rows that they list."""
GIVEN = Keyspace[bytes](b"G", fold=HASH, row_hash=16, negated_period=8)
"""An empty cell for each period that has given this row. The latest period comes first."""
TIMER = Keyspace[bytes](b"t", name=HASH, due=8, quiet_until=8, nonce=8)
"""An empty cell for each `TIMER_CELL` that is due then."""
THRESHOLD = Keyspace[bytes](b"h", rule=HASH, key=REST)
"""A cell for each time (8) from which a threshold holds."""
OUTBOX = Keyspace(b"x", Cell(b"alert", Alert), receiver=HASH, end=8, id=REST)
"""An alert that the receiver has yet to take."""
SILENCE = Keyspace(b"silence/", Cell(b"silence", Silence), rule_and_key_hash=REST)
"""Keeps some alerts from their receivers."""
UNSENT = Keyspace[bytes](b"u", route=HASH, round=4, row=REST)
"""An empty cell for each time since which a receiver is `OWED` a look at this row."""
ROUND = Keyspace(b"round/", Cell(b"round", Round), route=REST)
"""Which `UNSENT` keys are in use: those of this round, and of the one before."""
SENT = Keyspace[bytes](b"y", route=HASH, row=REST)
"""A `TICKETED` cell with a digest of the row as it was sent. A `?` follows until it is taken."""
CALL = Keyspace(b"call/", Cell(b"call", Call), route=HASH, sender=REST)
"""A call to a receiver whose end is not known yet."""
SENDING = Keyspace(b"sending/", Cell(b"sending", Sending), route=REST)
"""While a command fills a receiver, the streams leave that to it."""
LATEST = Keyspace[bytes](b"latest")
"""An empty cell for each step of time (8) in which some event arrived."""
RECENT = Keyspace[bytes](b"recent/", table=REST)
"""An empty `DATED` cell for each of the table's newest rows."""
FANOUT = Keyspace(b"f/", Cell(b"", FanOut, msgspec.msgpack), walk=REST)
"""A cell for each time that this walk is `OWED`. Format 1 named a walk by its link."""
LETTER = Keyspace(b"dead/", Cell[Letter](b"letter", LETTERS, msgspec.msgpack), id=REST)
"""A dead letter, and beside it the cell `at` with the time at which it last failed."""
HEARTBEAT = Keyspace(b"pulse/", Cell(b"pulse", Heartbeat), worker=REST)
"""The latest heartbeat of a worker, or of `dump`."""
BATCH = Keyspace(b"flight/", Cell(b"since", bytes), writer=REST)
"""When the writer's batch in progress began, in seconds. Empty between batches, 0 if it failed."""
WATERMARK = Keyspace(b"progress/", Cell(b"", Watermark), reader=REST)
"""A cell for each input and partition."""
POSITION = Keyspace(b"position/", Cell(b"at", str), reader=REST, input=REST)
"""How far an input is written. For `binlog`, it holds [file number, offset]."""
FILE_POSITION = Keyspace(b"position/", Cell(b"mark", FilePosition), reader=REST, path_hash=REST)
"""The same for a file, with its name in the cell `path`."""
OFFSETS = Keyspace[bytes](b"position/", reader=REST, cluster=REST, topic=REST)
"""A cell for each partition of a Kafka topic, with its next offset, and the topic's `id`."""
POLL = Keyspace[bytes](b"position/", reader=REST, poll=REST, source=REST)
"""A polled source's cells `cursor`, and `by` for who polled it last."""
FILES = Keyspace(b"version/", Cell(b"files", bytes), revision=REST, offset=REST)
"""A piece of a revision's packed files."""
SIGNATURE = Keyspace[bytes](b"signed/", revision=REST)
"""An empty cell for each key that signed it: HMAC-SHA256 of the job's packed name and its files."""
DUMP_NOTE = Keyspace(b"dumps/", Cell(b"note", DumpNote), run=REST)
"""A dump that is running, has stopped or was refused."""
PLAN = Keyspace(b"plan/", Cell(b"", Plan, msgspec.msgpack), run=REST)
"""A cell for each upstream whose database that dump reads."""
STAGED = Keyspace(
    b"staged/",
    Cell(b"", list[tuple[bytes, bytes]], msgspec.msgpack),
    run=REST,
    kind=REST,
    source=REST,
    range=REST,
    digest=REST,
)
"""Some keys and packed records that `full --changed` has set aside, while it runs."""
CASCADE = Keyspace[bytes](b"k", source_and_fields=HASH, parent=REST)
"""A cell for each `STAMP` at which that parent went, with what its children get."""
CLASH = Keyspace(b"clash/", Cell(b"since", int), source=REST, key=REST)
"""When this key was found on two shards."""
GUESS = Keyspace(b"guess/", Cell(b"source", str), mirror_row=REST)
"""A mirror row that was given a snapshot's value of a new field, for want of its own."""
DRIFT = Keyspace(b"drift/", Cell(b"drift", Drift, msgspec.msgpack), source=REST, key=REST)
"""A row that the audit has found to differ from its database."""
AUDIT = Keyspace(b"audit/", Cell(b"", list[str]), upstream=REST)
"""A cell for each of the audit's walks, with the key that it has got to."""
HISTORY = Keyspace(b"log/", Cell(b"entry", Entry), started_and_nonce=REST)
"""One of the latest commands that may have changed the store."""
STALL = Keyspace(b"stall/", Cell(b"stall", Stall), watchdog=REST)
"""The step that has been stuck for longest in one worker or task."""
RUNNING = Keyspace(b"live/", Cell(b"", Report), attempt=REST)
"""A cell for each task of one run of a command."""
STOP = Keyspace(b"stop/", Cell(b"stop", Report), attempt=REST)
"""Asks those tasks to end."""
DONE = Keyspace(b"done/", Cell(b"", Report), run=REST)
"""A cell for each finished task of a dump, whichever attempt did it."""
SUSPECT = Keyspace(
    b"suspect/", Cell(b"difference", Difference, msgspec.msgpack), run=REST, row=REST
)
"""A row that a verify will look at again."""
TRACE = Keyspace(b"trace/", Cell(b"story", Trace), time_and_nonce=REST)
"""A trace on its way to `tidemill trace`."""
PROBE = Keyspace[bytes](b"probe/", nonce=REST)
"""For a moment, a cell by which `doctor` reads the store's clock."""
TICKET = Keyspace[bytes](b"ticket")
"""The store's own counter of tickets."""

# The cells of the row `job`.

FORMAT_CELL = Cell(b"format", str)
"""The format's number."""
RELEASE = Cell(b"release", Release)
"""The job as the store runs it. It is only ever changed by compare-and-swap."""
STATE_ID = Cell(b"id", str)
"""With the generation, it makes the `reader` of positions. A new one forgets them."""
FLOOR = Keyspace[bytes](b"floor:", source=REST, stamp=2 + VERSION_BYTES)
"""Empty. A truncate: the source's cells below the highest stamp count as absent."""
EXPIRED = Cell(b"expiry", Expired)
"""The horizons up to which rows have been deleted, and their traces removed."""
DOUBT = Cell(b"doubt", int)
"""The ticket at which a worker woke to find that it may have spoilt a group."""
TOOL_LOADING = Cell(b"tool loading", int)
"""When a stream last had a row of a capture tool's own snapshot, if windows read tables."""
PROPOSED = Cell(b"proposed", str)
"""The revision that `publish` asks the workers to try, and a nonce."""
NOT_WIDENED = Cell(b"not widened", str)
"""Why a worker last gave the release's `widening` up."""
VERIFIED = Cell(b"verified", Verified)
"""The result of the last verify."""
TRACING = Cell(b"trace", TraceRequest)
"""What `tidemill trace` asks for."""
OWED_ALERTS = Cell(b"owed alerts", tuple[int, int])
"""The span that the last dump has judged and the stream had yet to. Its alerts are held."""
PAUSE = Cell(b"pause", Pause)
"""Set from `tidemill pause` until `tidemill resume`."""
STOP_STREAMS, STOP_DUMPS = Cell(b"stop streams", str), Cell(b"stop dumps", str)
"""A nonce. A command of that kind ends when it sees it change."""
SCRATCH = Cell(b"scratch", bytes)
"""Marks a store of verify's or of a test's, whose rows go to no sink."""
LOG_MARK, END_MARK = Cell(b"log:", LogMark), Cell(b"end:", LogMark)
"""Followed by an epoch, and any `@UPSTREAM`: how far its log was seen to go, and when it ended."""
MYSQL_SERVER = Cell(b"mysql:", str)
"""Followed by the same: the server whose binlog it follows."""
SLOT = Cell(b"slot:", str)
"""Followed by the same: the name of PostgreSQL's replication slot."""

# The sets table.

KEY_INDEX = Keyspace[bytes](b"i", source_and_fields=HASH, value=REST)
"""The keys of the source's rows that have this value in those fields, each under a ticket."""
LINK = Keyspace[bytes](b"r", root_and_read=HASH, key=REST)
"""The roots that have asked for this key by a computed value, each under its build's ticket."""
FORMAT_1_LINK = Keyspace[bytes](b"l", root_and_read=HASH, key=REST)
"""The same for every read, and without tickets, until a dump has filled the key indexes."""
SAMPLE = Keyspace[bytes](b"", mirror_or_index=6)
"""About one in a thousand of its keys, by which a dump splits it into ranges."""

# The table of owners.

OWNER = Keyspace(b"", Cell(b"job", str), table=REST)
"""The job that writes this output table."""

# A queue's table.

QUEUE_FORMAT = Keyspace(b"format", Cell(b"format", bytes))
"""The format's number, and the cell `lost` once anything has been trimmed."""
HEADS = Keyspace[bytes](b"heads")
"""A cell for each `LOG`, with how many blocks it has had."""
BLOCK = Keyspace(b"p", Cell(b"", list[Item], msgspec.msgpack), log=13, number=8)
"""Some items, in a cell named after the time (8) of writing."""
SUBSCRIBER = Keyspace[bytes](b"reader/", job=REST, reader=REST)
"""A cell for each `LOG` with the next block to read, `since`, and `lost` if it missed any."""

# Names of cells that the rows above mention.
PATH, CURSOR, POLLED_BY, SINCE, LOST = b"path", b"cursor", b"by", b"since", b"lost"
TOPIC_ID, FAILED_AT = b"id", b"at"
