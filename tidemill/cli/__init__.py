"""The `tidemill` command."""

import atexit
import gc
import os
import sys

from tidemill.cli.commands import app
from tidemill.cli.terminal import show_logs
from tidemill.model.errors import Stopped, TidemillError


def main() -> None:
    debug = bool(os.environ.get("TIDEMILL_DEBUG"))
    show_logs(of_libraries=debug)
    atexit.register(gc.freeze)  # or Python's last look for cycles takes a tenth of a second
    try:
        app(prog_name="tidemill")
    except TidemillError as error:
        if debug:
            raise
        print(error, file=sys.stderr)
        raise SystemExit(130 if isinstance(error, Stopped) else 1) from None
