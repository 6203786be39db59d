"""Helm, and the other programs that check what is deployed."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[3]
CHART = ROOT / "helm"
APIS = "--api-versions", "keda.sh/v1alpha1", "--api-versions", "monitoring.coreos.com/v1"


def program(name):
    """Return a program's path. A missing one skips its tests on a developer's machine, and fails them in CI."""
    folders = [f"{sys.prefix}/bin", f"{sys.prefix}/cluster/bin", f"{sys.prefix}/servers/bin", os.environ["PATH"]]
    if found := shutil.which(name, path=os.pathsep.join(folders)):
        return found
    return (pytest.fail if os.environ.get("CI") else pytest.skip)(f"This needs {name}; see setup.sh.")


def call(name, *arguments, check=True, **options):
    done = subprocess.run([program(name), *map(str, arguments)], capture_output=True, text=True, **options)
    assert not (check and done.returncode), done.stdout + done.stderr
    return done


def helm(*arguments, base="cpu", values=None, **options):
    files = "--values", CHART / f"ci/{base}.yaml", "--values", "-"
    return call("helm", *arguments, CHART, *files, input=json.dumps(values or {}, ensure_ascii=False), **options)


def render(base="cpu", values=None, apis=APIS):
    """Return the chart's manifests by kind and name."""
    manifests = filter(None, yaml.safe_load_all(helm("template", "wb", *apis, base=base, values=values).stdout))
    return {(each["kind"], each["metadata"]["name"].removeprefix("wb-")): each for each in manifests}


def pod_of(manifest):
    return manifest["spec"].get("template", manifest)["spec"]
