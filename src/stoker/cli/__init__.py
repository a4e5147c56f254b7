"""The commands: a thin layer over the client.

Command modules import anything slow inside their functions, because every start of `stoker`,
`--help` included, imports all of them.
"""

INTERRUPTED = 130


def main() -> None:
    try:
        _run()
    except KeyboardInterrupt:
        raise SystemExit(INTERRUPTED) from None


def _run() -> None:
    from stoker.cli.app import app
    from stoker.cli.output import fail
    from stoker.spec.errors import StokerError

    try:
        app(prog_name="stoker")
    except StokerError as error:
        fail(error.message)
    except OSError as error:
        fail(f"{error.filename}: {error.strerror}" if error.filename else str(error))
