"""Tells Kubernetes which workers hold shards, so that scaling in removes the idle ones first."""

import json
import os
import ssl
import time
import urllib.request
from collections.abc import Callable
from http.client import HTTPException
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import quote

from redis import RedisError

from warmbatch.fleet.events import Outage
from warmbatch.fleet.redis.registry import read_workers
from warmbatch.fleet.redis.state_cache import StateCache
from warmbatch.secret_files import SecretFiles
from warmbatch_worker.errors import Refused, first_line

COST = "controller.kubernetes.io/pod-deletion-cost"  # Among ready pods, the one with the lowest cost goes first.


class PodDeletionCosts:
    def __init__(self, account: Path) -> None:
        """`account` is the folder of a pod's service account."""
        host, port = (os.environ.get(f"KUBERNETES_SERVICE_{part}") for part in ("HOST", "PORT"))
        if not (host and port):
            raise Refused("--service-account is for a pod, and KUBERNETES_SERVICE_HOST is not set; leave it out.")
        self._login = SecretFiles(account, "token", "namespace", "ca.crt")
        self._server = f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"
        _, _, certificate = self._login.current()
        trust = urllib.request.HTTPSHandler(context=ssl.create_default_context(cadata=certificate))
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), trust)
        self._marked: dict[str, bool] = {}

    def keep_marking(self, cache: StateCache, is_leader: Callable[[], bool], seconds: float) -> None:
        """Annotate the pods every `seconds`. Give it its own thread, so that a slow API server holds up no job."""
        outage = Outage("Kubernetes")
        while True:
            try:
                if is_leader():
                    self._mark_all(cache)
                else:
                    self._marked.clear()  # The leader changes them meanwhile.
                outage.end()
            except RedisError:
                pass  # The controller's loop reports it.
            except (OSError, HTTPException) as error:
                outage.note(f"Cannot mark the busy pods: {first_line(error)}; check the service account's role.")
            time.sleep(seconds)

    def _mark_all(self, cache: StateCache) -> None:
        # A worker's name is its host name and a suffix, and a pod's host name is the pod's name.
        workers = read_workers(cache.redis, cache.fleet, cache.now())
        pods = {worker.name.rpartition("-")[0]: worker.shards > 0 for worker in workers if worker.state == "ready"}
        self._marked = {pod: is_busy for pod, is_busy in self._marked.items() if pod in pods}
        for pod, is_busy in pods.items():
            if self._marked.get(pod) != is_busy:
                self._annotate(pod, "1" if is_busy else "0")
                self._marked[pod] = is_busy

    def _annotate(self, pod: str, cost: str) -> None:
        token, namespace, _ = self._login.current()
        request = urllib.request.Request(
            f"{self._server}/api/v1/namespaces/{quote(namespace, safe='')}/pods/{quote(pod, safe='')}",
            json.dumps({"metadata": {"annotations": {COST: cost}}}).encode(),
            {"Authorization": f"Bearer {token}", "Content-Type": "application/merge-patch+json"},
            method="PATCH",
        )
        try:
            self._opener.open(request, timeout=10).close()
        except HTTPError as error:
            if error.code != 404:  # That worker runs elsewhere.
                raise
