"""Phrases that many messages share."""


def row_count(rows: int) -> str:
    return "1 row" if rows == 1 else f"{rows:,} rows"
