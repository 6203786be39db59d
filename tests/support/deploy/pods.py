"""Runs a rendered pod as a process, the way a kubelet would. Each has a loopback address of its own."""

import base64
import os
import re
import subprocess
import sys
import urllib.request
from itertools import count
from pathlib import Path

from support.deploy.chart import pod_of, program
from support.fleet import LoggedProcess


class Node:
    def __init__(self, folder, manifests, secrets):
        self.folder = folder
        self.manifests = manifests
        self.pods = []
        self.hosts = {}
        self.more_mounts = {}
        self._numbers = count(2)
        (folder / "gates").mkdir()
        for (kind, _), manifest in manifests.items():
            if kind in ("Secret", "ConfigMap"):
                decode = (lambda text: base64.b64decode(text).decode()) if kind == "Secret" else str
                self.write(manifest["metadata"]["name"], {key: decode(each) for key, each in manifest["data"].items()})
        for name, values in secrets.items():
            self.write(name, values)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for pod in self.pods:
            pod.kill()
            pod.wait()
            print(f"--- {pod.args}\n{pod.log.read_text()[-3000:]}")

    def write(self, name, values):
        """Write a Secret or a ConfigMap as a kubelet does: into a new folder, to which a link is then swapped."""
        (version := self.folder / name / f"..{next(self._numbers)}").mkdir(parents=True)
        for key, value in values.items():
            (version / key).write_text(value)
        (version.parent / "..next").symlink_to(version.name)
        (version.parent / "..next").replace(version.parent / "..data")
        for key in values.keys() - {path.name for path in version.parent.iterdir()}:
            (version.parent / key).symlink_to(f"..data/{key}")

    def start(self, kind, name, address=None, **more):
        spec = pod_of(self.manifests[kind, name])
        (container,) = spec["containers"]
        number = next(self._numbers)
        address = address or f"127.0.0.{number}"
        volumes = {volume["name"]: self._volume(volume, number) for volume in spec.get("volumes", [])}
        mounts = {each["mountPath"]: volumes[each["name"]] for each in container.get("volumeMounts", [])}
        places = mounts | self.more_mounts | self.hosts
        variables = {}

        def here(text):
            text = re.sub(r"\$\$|\$\((\w+)\)", lambda match: variables[match[1]] if match[1] else "$", text)
            for theirs, ours in places.items():
                text = re.sub(rf"(^|[=@]|//){re.escape(theirs)}\b", rf"\g<1>{ours}", text)
            return text

        for each in container["env"]:
            source = each.get("valueFrom", {}).get("secretKeyRef")
            given = (self.folder / source["name"] / source["key"]).read_text() if source else address
            variables[each["name"]] = here(each["value"]) if "value" in each else given
        # Our images' entry point, with the model faked.
        command = [*map(program, container.get("command", []))] or [sys.executable, "-m", "support.fleet_main"]
        ours = {
            "PATH": f"{sys.prefix}/servers/bin:{os.environ['PATH']}",
            "PYTHONPATH": str(Path(__file__).parents[2]),
            "GATES": self.folder / "gates",
        }
        with (log := self.folder / f"{name}-{number}.log").open("wb") as output:
            arguments = [*command, *map(here, container["args"])]
            pod = Pod(arguments, env=ours | variables | more, cwd=self.folder, stdout=output, stderr=subprocess.STDOUT)
        pod.log = log
        pod.spec = spec
        pod.container = container
        pod.address = address
        self.pods.append(pod)
        return pod

    def _volume(self, volume, number):
        if name := volume.get("secret", {}).get("secretName") or volume.get("configMap", {}).get("name"):
            return str(self.folder / name)
        (path := self.folder / f"{volume['name']}-{number}").mkdir()
        return str(path)


class Pod(LoggedProcess, subprocess.Popen):
    def passes(self, probe):
        asked = self.container[f"{probe}Probe"]
        return self.get(asked["httpGet"]["port"], asked["httpGet"]["path"]) is not None

    def get(self, port_name, path):
        (port,) = (each["containerPort"] for each in self.container["ports"] if each["name"] == port_name)
        try:
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with opener.open(f"http://{self.address}:{port}{path}", timeout=60) as reply:
                return reply.read().decode()
        except OSError:
            return None

    def delete(self):
        """Send SIGTERM, and return the exit status, which must come within the grace period."""
        self.terminate()
        return self.wait(self.spec["terminationGracePeriodSeconds"])
