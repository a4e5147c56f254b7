"""The server's Files and Batches APIs, as the commands use them."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

from stoker.client import Client, NotFound

Batch = dict[str, Any]


class Remote:
    def __init__(self, client: Client) -> None:
        self.client = client

    def upload(self, path: Path) -> str:
        with path.open("rb") as contents:
            name = path.name.encode(errors="replace").decode()
            form = {"data": {"purpose": "batch"}, "files": {"file": (name, contents)}}
            return str(self._call("POST", "files", **form, timeout=600)["id"])

    def contents(self, file: str) -> Iterator[bytes]:
        with self.client.request("GET", f"/v1/files/{file}/content") as reply:
            yield from reply.iter_bytes()

    def delete_file(self, file: str) -> None:
        self._call("DELETE", f"files/{file}")

    def create(self, order: dict[str, Any]) -> Batch:
        return self._call("POST", "batches", json=order)

    def batch(self, id: str) -> Batch:
        return self._call("GET", f"batches/{_segment(id)}")

    def without_deleted_files(self, batch: Batch) -> Batch:
        """A batch goes on naming its results, though `batch run` deletes them once it has them."""
        fields = ("output_file_id", "error_file_id")
        return batch | {key: None for key in fields if batch[key] and not self._has(batch[key])}

    def batches(self, most: int) -> list[Batch]:
        found: list[Batch] = []
        while len(found) < most:
            after = found[-1]["id"] if found else ""
            query = {"limit": min(100, most - len(found)), "after": after}
            page = self._call("GET", "batches", params=query)
            found += page["data"]
            if not page["has_more"]:
                break
        return found

    def cancel(self, id: str) -> None:
        self._call("POST", f"batches/{_segment(id)}/cancel")

    def _has(self, file: str) -> bool:
        try:
            self._call("GET", f"files/{file}")
        except NotFound:
            return False
        return True

    def _call(self, method: str, path: str, **options: Any) -> dict[str, Any]:
        with self.client.request(method, f"/v1/{path}", **options) as reply:
            document: dict[str, Any] = json.loads(reply.read())
        return document


def _segment(id: str) -> str:
    return quote(id or " ", safe="", errors="replace").replace(".", "%2E")
