"""The tasks that rebuild a source's history: from an archive of its changes, and its snapshot."""

from collections.abc import Iterator

from tidemill.connectors.files.parts import Part, open_part
from tidemill.core import history
from tidemill.core.versions import past_versions
from tidemill.core.writer import Writer
from tidemill.formats.decoder import Decoder
from tidemill.formats.lines import stems
from tidemill.formats.message import Message, Unfollowable
from tidemill.model.change import Change, collapse
from tidemill.model.errors import InputError
from tidemill.model.limits import MAX_RECORD_BYTES
from tidemill.runtime.tasks.load import pages
from tidemill.runtime.tasks.ranges import Range
from tidemill.runtime.tasks.task import Task
from tidemill.state.values import MessageLetter


class ReplayChanges(Task, frozen=True, tag="ReplayChanges"):
    """Take the versions out of one file of messages. The mirrors have the snapshot already."""

    part: Part

    def run(self, writer: Writer) -> Iterator[None]:
        for page in pages(self._changes(writer), writer.context.tuning.batch_records):
            writer.prune(writer.absorb(collapse(past_versions(writer.state.job, page))))
            writer.counts["read"] += len(page)
            yield

    def _changes(self, writer: Writer) -> Iterator[Change]:
        job, path = writer.state.job, self.part.path
        upstream, origin = job.upstreams[self.part.upstream], tuple(stems(path.rpartition("/")[2]))
        decoder = Decoder(job, upstream.format, upstream)
        with open_part(self.part) as file:
            for number, line in enumerate(
                iter(lambda: file.readline(MAX_RECORD_BYTES + 1), b""), 1
            ):
                if not line.strip():
                    continue
                place = f"{path}:{number}"
                try:
                    for _, made in decoder.decode(Message(line, place, number, origin)):
                        yield from made
                except InputError as error:
                    how = line, upstream.format, number, upstream.epoch, (), 0, upstream.name
                    letter = MessageLetter(place, "decode", str(error), *how)
                    error.args = (f"{place}: {error}",)
                    if isinstance(error, Unfollowable):
                        raise
                    writer.context.reject(letter, error)


class AddCurrent(Range, frozen=True, tag="AddCurrent"):
    def run(self, writer: Writer) -> Iterator[None]:
        source = writer.state.job.sources[self.source]
        return history.add_current(writer, source, self.start, self.stop)


class EndMissing(Range, frozen=True, tag="EndMissing"):
    time: int

    def run(self, writer: Writer) -> Iterator[None]:
        source = writer.state.job.sources[self.source]
        return history.end_missing(writer, source, self.start, self.stop, self.time)
