"""Batch lines, in and out."""

import json


def line(custom_id, body):
    url = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body})


def chat(text="Hi", **fields):
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 6, "temperature": 0} | fields


def completion(prompt="The sky is", **fields):
    return {"prompt": prompt, "max_tokens": 6, "temperature": 0} | fields


def write_batch(path, rows):
    """Write a Batch file. Each row is either a body, which gets the id `row-N`, or a whole line."""
    lines = [row if isinstance(row, str) else line(f"row-{at}", row) for at, row in enumerate(rows)]
    path.write_text("".join(f"{text}\n" for text in lines), encoding="utf-8")
    return path


def read_lines(path):
    return [json.loads(text) for text in path.read_bytes().splitlines()]


def bodies(path):
    return [row["response"]["body"] for row in read_lines(path)]


def answers(path):
    """Return the parts of an output file that must be the same from run to run, which ids and times are not."""
    rows = [(row["custom_id"], row["response"]["body"]) for row in read_lines(path)]
    return [(custom_id, body.get("choices"), body.get("usage"), body.get("error")) for custom_id, body in rows]


def drop_last_line(path):
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:-1]))
