import json

from tests.support.waiting import until

CHAT = "/v1/chat/completions"
ENDED = ("completed", "failed", "expired", "cancelled")


def line(number, content=None, model="model", **body):
    messages = [{"role": "user", "content": content or f"Question {number}"}]
    body = {"model": model, "messages": messages, "max_tokens": 8, "temperature": 0, **body}
    return {"custom_id": f"id-{number}", "method": "POST", "url": CHAT, "body": body}


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


def submit(client, rows, endpoint=CHAT, window="24h", **more):
    data = rows if isinstance(rows, bytes) else jsonl(rows)
    file = client.files.create(file=("input.jsonl", data), purpose="batch")
    return client.batches.create(
        input_file_id=file.id, endpoint=endpoint, completion_window=window, **more
    )


def ended(client, batch, timeout=120):
    def look():
        found = client.batches.retrieve(batch.id)
        return found.status in ENDED and found

    return until(look, timeout, lambda: client.batches.retrieve(batch.id))


def done(client, batch):
    return client.batches.retrieve(batch.id).request_counts.completed


def lines_of(client, file_id):
    return [json.loads(text) for text in client.files.content(file_id).read().splitlines()]


def ids(rows):
    return [row["custom_id"] for row in rows]


def text_of(result):
    return result["response"]["body"]["choices"][0]["message"]["content"]
