"""The `tidemill` command."""

import os
import sys

from tidemill.cli.commands import app
from tidemill.errors import TidemillError
from tidemill.run.board import Stopped


def main() -> None:
    try:
        app(prog_name="tidemill")
    except TidemillError as error:
        if os.environ.get("TIDEMILL_TRACEBACK"):
            raise
        print(error, file=sys.stderr)
        raise SystemExit(130 if isinstance(error, Stopped) else 1) from None
