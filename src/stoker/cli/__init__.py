"""The commands: a thin layer over the client.

Command modules import anything slow inside their functions, because every start of `stoker`,
`--help` included, imports all of them.
"""

import gc
import os
import re
import sys

INTERRUPTED = 130


def main() -> None:
    # At Python's default, collections take a tenth of start-up and a twentieth of each request.
    gc.set_threshold(20_000, 20, 20)
    try:
        _run()
    except KeyboardInterrupt:
        raise SystemExit(INTERRUPTED) from None


def _run() -> None:
    from stoker.cli.app import app
    from stoker.cli.output import fail
    from stoker.spec.errors import StokerError

    for argument in sys.argv[1:]:
        if re.search("[\ud800-\udfff]", argument):
            fail(f"The argument {os.fsencode(argument)!r} is not UTF-8 text.")
    try:
        app(prog_name="stoker")
    except StokerError as error:
        fail(error.message)
    except OSError as error:
        fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
