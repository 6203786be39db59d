"""Connections that leave a Redis once it has become a replica.

A managed Redis fails over by giving its name to another server, and may leave open connections on the old one. Only a
new connection looks the name up again. redis-py reconnects by itself only under Sentinel.
"""

from typing import Any

import redis
from redis.connection import AbstractConnection

# Redis 6 wraps a script's error in one of its own. The second is what a blocked client is told.
_SIGNS_OF_DEMOTION = ("-READONLY ", "UNBLOCKED force unblock")


class _LeavesReplicas(AbstractConnection):
    """Kombu looks among a class's direct bases for the arguments that it takes, which is why this has a base."""

    def read_response(self, *arguments: Any, **options: Any) -> Any:
        try:
            return super().read_response(*arguments, **options)
        except redis.ResponseError as error:
            if isinstance(error, redis.ReadOnlyError) or any(sign in str(error) for sign in _SIGNS_OF_DEMOTION):
                self.disconnect()
                raise redis.ConnectionError("it is a replica, which takes no writes") from error
            raise


class PrimaryConnection(_LeavesReplicas, redis.Connection):
    pass


class PrimaryTlsConnection(_LeavesReplicas, redis.SSLConnection):
    pass
