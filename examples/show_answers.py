"""Print the answers in a results file: `show_answers.py RESULTS.jsonl`."""

import json
import sys
from pathlib import Path

print()
with Path(sys.argv[1]).open(encoding="utf-8") as lines:
    for row in map(json.loads, lines):
        body = row["response"]["body"]
        if row["response"]["status_code"] != 200:
            print(f"{row['custom_id']}: failed: {body['error']['message']}")
        for choice in body.get("choices", []):
            text = choice["message"]["content"] if "message" in choice else choice["text"]
            print(f"{row['custom_id']}: {text!r}")
