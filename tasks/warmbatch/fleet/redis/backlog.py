"""The number of unfinished shards of each model, in a form that KEDA's Redis scaler counts."""

from typing import Any

from warmbatch.fleet.redis import redis_keys


def publish_backlog(client: Any, fleet: str, shards_by_model: dict[str, int]) -> None:
    """Make each model's list as long as its number of shards.

    A list only grows or shrinks by the difference, so a reader never sees it empty in between.
    """
    published = {model.decode() for model in client.smembers(redis_keys.backlogs(fleet))}
    models = list(published | shards_by_model.keys())
    reading = client.pipeline()
    for model in models:
        reading.llen(redis_keys.backlog(model))
    writing = client.pipeline()
    for model, length in zip(models, reading.execute(), strict=True):
        key = redis_keys.backlog(model)
        wanted = shards_by_model.get(model, 0)
        if not wanted:
            writing.delete(key).srem(redis_keys.backlogs(fleet), model)
        elif wanted < length:
            writing.ltrim(key, 0, wanted - 1)
        elif wanted > length:
            writing.rpush(key, *[0] * (wanted - length)).sadd(redis_keys.backlogs(fleet), model)
    writing.execute()
