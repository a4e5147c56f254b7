"""`stoker logs`."""

import time
from typing import Annotated

import typer

from stoker.cli import options
from stoker.cli.output import note, say
from stoker.spec.errors import Unavailable
from stoker.spec.home import Home

app = options.Commands()


@app.command()
def logs(
    name: options.ModelName,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on as it is written.")] = False,
    replica: Annotated[str | None, typer.Option(metavar="ID", help="Only this replica.")] = None,
) -> None:
    """Show the end of a model's engine logs."""
    try:
        client = options.connect()
        page = client.logs(name, replica=replica)
    except Unavailable as error:
        folder = Home.from_environment().replica_logs
        if error.code == "no_server" and folder.exists():
            error.message += f"\nThis home's engines have their logs in {folder}."
        raise
    if not any(chunk.text for chunk in page.chunks):
        note(f"{name} has no log yet. `stoker status {name}` shows what it is doing.")
    shown = None
    while True:
        for chunk in page.chunks:
            if chunk.text and chunk.replica != shown:
                shown = chunk.replica
                note(f"==> {shown} <==", colour="cyan")
            # Progress bars redraw their line after a bare carriage return.
            say(chunk.text.replace("\r\n", "\n").replace("\r", "\n"), newline=False)
        if not follow:
            return
        time.sleep(0.5)
        page = client.logs(name, cursor=page.cursor, replica=replica)
