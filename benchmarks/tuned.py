"""The catalog, tuned by hand: python -m benchmarks.tuned full|stream STORE INPUT

It follows the same protocol as Tidemill, on the same store calls, and so has the same guarantee. It
knows its four tables, checks no input, has no guard against a short snapshot, and uses one process.
"""

import gc
import struct
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from tidemill.stores import Cells, Store, open_store

BATCH, PAGE = 100_000, 4000
VERSION = struct.Struct(">IQIB")
pack, to_json = msgspec.msgpack.encode, msgspec.json.encode


class Item(msgspec.Struct, gc=False):
    id: int
    seller_id: int
    category_id: int
    title: str
    price_cents: int
    status: str


class Sku(msgspec.Struct, gc=False):
    id: int
    item_id: int
    colour: str | None
    stock: int


class Seller(msgspec.Struct, gc=False):
    id: int
    name: str
    country: str | None


class Category(msgspec.Struct, gc=False):
    id: int
    name: str
    parent_id: int | None


class Origin(msgspec.Struct, gc=False):
    table: str
    file: str
    pos: int
    row: int


class Envelope(msgspec.Struct, gc=False):
    source: Origin
    before: msgspec.Raw
    after: msgspec.Raw


KINDS = {"item": (b"i", Item), "sku": (b"k", Sku), "seller": (b"s", Seller)}
KINDS["category"] = b"c", Category
READ = {name: msgspec.json.Decoder(kind | None) for name, (_, kind) in KINDS.items()}
UNPACK = {start: msgspec.msgpack.Decoder(kind).decode for start, kind in KINDS.values()}


def full(store: Store, folder: Path) -> None:
    file, offset = (folder / "_as_of").read_text().rpartition(".")[2].split(":")
    version = VERSION.pack(int(file), int(offset), 0, 0)
    for name, (start, _) in KINDS.items():
        for lines in _batches(folder / f"{name}.jsonl", BATCH // 4):
            rows: dict[bytes, Cells] = defaultdict(dict)
            for record in READ[name].decode_lines(b"".join(lines)):
                rows[start + (key := record.id.to_bytes(4))] = {version: (value := pack(record))}
                if name == "sku":
                    rows[b"p" + record.item_id.to_bytes(4)][key + version] = value
            store.put("state", rows)
    store.put("state", {b"floor": {version: b""}})
    start = b"i"
    while items := _build(store, partial(store.scan, "state", start, b"j", PAGE)):
        start = max(items) + b"\0"


def stream(store: Store, path: Path) -> None:
    for number, lines in enumerate(_batches(path, BATCH), 1):
        latest: dict[bytes, tuple[bytes, bytes]] = {}
        for each in msgspec.json.Decoder(Envelope).decode_lines(b"".join(lines)):
            origin = each.source
            version = VERSION.pack(int(origin.file[-6:]), origin.pos, origin.row, 1)
            start, read = KINDS[origin.table][0], READ[origin.table].decode
            before, after = read(each.before), read(each.after)
            for record, value in (before, b""), (after, after and pack(after)):
                if record:
                    row = start + record.id.to_bytes(4)
                    latest[row] = max(latest.get(row, ()), (version, value))
        _apply(store, latest)
        store.put("state", {b"offset": {b"batches": b"%d" % number}})


def _apply(store: Store, latest: dict[bytes, tuple[bytes, bytes]]) -> None:
    store.put("state", {row: {version: value} for row, (version, value) in latest.items()})
    roots = {row for row in latest if row[:1] == b"i"}
    copies: dict[bytes, Cells] = defaultdict(dict)
    garbage: dict[bytes, list[bytes]] = defaultdict(list)
    for row, cells in store.get("state", latest).items():
        *older, newest = sorted(cells)
        if older:
            garbage[row] = older
        if row[:1] == b"k":
            for parent in {UNPACK[b"k"](v).item_id.to_bytes(4) for v in cells.values() if v}:
                copies[b"p" + parent][row[1:] + newest] = cells[newest]
                garbage[b"p" + parent] += [row[1:] + version for version in older]
                roots.add(b"i" + parent)
    store.put("state", copies)
    for _, linked in store.members("links", [row for row in latest if row[0] in b"sc"], 1 << 30):
        roots.update(linked)
    keys = sorted(roots)
    for at in range(0, len(keys), PAGE):
        _build(store, partial(_roots, store, keys[at : at + PAGE]))
    store.delete("state", garbage)


def _roots(store: Store, keys: list[bytes]) -> dict[bytes, Cells]:
    return {key: {} for key in keys} | store.get("state", keys)


def _build(store: Store, read: Callable[[], dict[bytes, Cells]]) -> dict[bytes, Cells]:
    ticket, roots = store.ticket("state"), read()
    floor = max(store.get("state", [b"floor"])[b"floor"])

    def records(rows: Iterable[tuple[bytes, Cells]]) -> dict[bytes, Any]:
        newest = ((row, max(cells.items())) for row, cells in rows if cells)
        return {row: UNPACK[row[:1]](v) for row, (version, v) in newest if v and version >= floor}

    items = {row: each for row, each in records(roots.items()).items() if each.status == "on_sale"}
    links = defaultdict(list)
    for row, item in items.items():
        links[b"s" + item.seller_id.to_bytes(4)].append(row)
        links[b"c" + item.category_id.to_bytes(4)].append(row)
    store.add("links", links)
    rows = store.get("state", [*links, *(b"p" + row[1:] for row in items)])
    found = records((row, rows.get(row, {})) for row in links)
    above = defaultdict(list)
    for row, leaf in found.items():
        if row[:1] == b"c" and leaf.parent_id is not None:
            above[b"c" + leaf.parent_id.to_bytes(4)] += links[row]
    store.add("links", above)
    branches = {each.id: each for each in records(store.get("state", above).items()).values()}

    output: dict[bytes, Cells] = {b"%d" % int.from_bytes(row[1:]): {} for row in roots}
    for row, item in items.items():
        copies = sorted(rows.get(b"p" + row[1:], {}).items())
        newest = {name[:4]: value for name, value in copies if name[4:] >= floor}
        skus = [UNPACK[b"k"](value) for value in newest.values() if value]
        skus = [sku for sku in skus if sku.item_id == item.id]
        key = b"%d" % item.id
        cells = output[key] = {
            b"id": key,
            b"title": " ".join(item.title.split()).encode(),
            b"price_cents": b"%d" % item.price_cents,
            b"sku_count": b"%d" % len(skus),
            b"stock": b"%d" % sum([sku.stock for sku in skus]),
            b"colours": to_json(sorted({s.colour for s in skus if s.stock > 0 and s.colour})),
        }
        if seller := found.get(b"s" + item.seller_id.to_bytes(4)):
            cells[b"seller_name"] = seller.name.encode()
            if seller.country:
                cells[b"seller_country"] = seller.country.encode()
        if leaf := found.get(b"c" + item.category_id.to_bytes(4)):
            branch = branches.get(leaf.parent_id)
            path = f"{branch.name} > {leaf.name}" if branch else leaf.name
            cells[b"category_path"] = path.encode()
    store.replace("catalog", output, ticket)
    return roots


def _batches(path: Path, size: int) -> Iterator[list[bytes]]:
    with path.open("rb") as file:
        while lines := list(islice(file, size)):
            yield lines


if __name__ == "__main__":
    gc.disable()
    with open_store(sys.argv[2]) as opened:
        {"full": full, "stream": stream}[sys.argv[1]](opened, Path(sys.argv[3]))
