"""A helper of the process pool. It makes the calls that come over its connection."""

import gc
import os
import sys
import threading
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection

from tidemill.model.errors import TidemillError
from tidemill.runtime.session import Session


def serve(line: Connection) -> None:
    sys.path[:], work = line.recv()
    try:
        job = work.load_job()
    except TidemillError:
        return
    line.send(job.logic)
    session: Session | None = None
    try:
        while True:
            wanted, call, item = line.recv()
            try:
                if session and wanted != work:
                    ended: Session = session
                    session = None
                    ended.close()
                session, work = session or Session(wanted, job), wanted
                line.send((None, call(session, item)))
            except TidemillError as error:
                if os.environ.get("TIDEMILL_DEBUG"):
                    traceback.print_exc()
                line.send((error, None))
            except Exception:
                line.send((RuntimeError(traceback.format_exc()), None))
    finally:
        if session:
            session.close()


def _die_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_die_with_parent, daemon=True).start()
    with suppress(EOFError, ConnectionError):
        serve(Connection(int(sys.argv[1])))
    gc.freeze()  # the pool is waiting, so spare it Python's last look for cycles
