"""The number of unfinished shards of each model, in a form that KEDA's Redis scaler counts."""

from typing import Any

from warmbatch.fleet.redis import redis_keys


def publish_backlog(client: Any, fleet: str, shards_by_model: dict[str, int]) -> None:
    """A list only grows or shrinks by the difference, so a reader never sees it empty in between."""
    models = list({*shards_by_model, *(model.decode() for model in client.smembers(redis_keys.backlogs(fleet)))})
    reading, writing = client.pipeline(), client.pipeline()
    for model in models:
        reading.llen(redis_keys.backlog(model))
    for model, length in zip(models, reading.execute(), strict=True):
        key, wanted = redis_keys.backlog(model), shards_by_model.get(model, 0)
        if not wanted:
            writing.delete(key).srem(redis_keys.backlogs(fleet), model)
        elif wanted < length:
            writing.ltrim(key, 0, wanted - 1)
        elif wanted > length:
            writing.rpush(key, *[0] * (wanted - length)).sadd(redis_keys.backlogs(fleet), model)
    writing.execute()
