"""Rows of `MEMBER` cells: what each root adds to something, under the ticket of its build."""

import hashlib
from collections.abc import Container

import msgspec

from tidemill.model.records import pack
from tidemill.state.layout import MEMBER, SUMMARY, TICKETED
from tidemill.stores import Cells

GONE = b""


def member_id(root: bytes) -> bytes:
    return hashlib.blake2b(root, digest_size=12).digest()


def latest(cells: Cells) -> list[bytes]:
    """Return the name that has the highest ticket, for each subject."""
    subject = TICKETED.subject
    return list({name[subject]: name for name in sorted(cells)}.values())


def live(cells: Cells, tag: bytes) -> bytes:
    """Return, as one packed list, the values of the members that have this definition's tag."""
    values = (cells[name] for name in latest(cells))
    packed = SUMMARY.packed
    return pack([msgspec.Raw(value[packed]) for value in values if value.startswith(tag)])


def outdated(cells: Cells, oldest: int) -> list[bytes]:
    """Name the cells that can go, given the oldest ticket that may still be in use."""
    names = latest(cells)
    dead = [n for n in names if not cells[n] and int.from_bytes(n[TICKETED.ticket]) < oldest]
    return dead if len(names) == len(cells) else [*cells.keys() - names, *dead]


def left_over(cells: Cells, since: int, spared: Container[bytes]) -> Cells:
    """Return the cells that take out each member which no build has written since a ticket."""
    return {
        MEMBER.join(name[MEMBER.root], since): GONE
        for name in latest(cells)
        if cells[name] and int.from_bytes(name[TICKETED.ticket]) < since
        if name[MEMBER.root] not in spared
    }
