"""Batches through the official SDK, timed from the upload to the last byte of the output."""

import time

from tests.batch.support import CHAT, ENDED


def submit(client, path):
    with path.open("rb") as contents:
        file = client.files.create(file=contents, purpose="batch")
    return client.batches.create(input_file_id=file.id, endpoint=CHAT, completion_window="24h")


def run(client, path, meanwhile=lambda batch: time.sleep(0.25)):
    """The ended batch, and its seconds. `meanwhile` is called until it ends."""
    began = time.monotonic()
    batch = submit(client, path)
    while batch.status not in ENDED:
        meanwhile(batch)
        batch = client.batches.retrieve(batch.id)
    with client.files.with_streaming_response.content(batch.output_file_id) as output:
        lines = sum(piece.count(b"\n") for piece in output.iter_bytes())
    if lines != batch.request_counts.total:
        raise RuntimeError(f"Only {lines} results came back: {batch}")
    return batch, time.monotonic() - began
