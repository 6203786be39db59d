"""The Dockerfiles' steps, in a new virtual environment in place of a container."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys

import pytest
import typer.main

from support.batches import bodies, chat, write_batch
from support.deploy.chart import ROOT, call
from support.fleet import TIMEOUT, until
from warmbatch.cli.app import app
from warmbatch.local.servers import free_port

FOR_THE_SYSTEM = ("apt-get ", "useradd ")


class Image:
    def __init__(self, folder, name, base=(), **arguments):
        """`base` is what the base image would have installed."""
        self.folder, self.work, self.arguments = folder, folder, arguments
        subprocess.run([sys.executable, "-m", "venv", folder / "python"], check=True)
        self.variables = os.environ | {"PATH": f"{folder}/python/bin:{os.environ['PATH']}"}
        for command in base:
            self.run(command)
        text = re.sub(r"\\\n|^#.*\n", "", (ROOT / f"docker/{name}.Dockerfile").read_text(), flags=re.MULTILINE)
        for word, rest in re.findall(r"^([A-Z]+) (.*)$", text, re.MULTILINE):
            if word not in ("FROM", "SHELL", "USER", "CMD"):
                getattr(self, word.lower())(re.sub(r"(^|=)/(opt|cache|tmp)\b", rf"\1{folder}/\2", rest))

    def arg(self, text):
        name, _, default = text.partition("=")
        self.variables[name] = self.arguments.get(name, default)

    def env(self, text):
        self.variables |= dict(pair.split("=", 1) for pair in text.split())

    def workdir(self, path):
        self.work = self.folder / path
        self.work.mkdir(parents=True, exist_ok=True)

    def copy(self, text):
        *sources, target = text.split()
        for source in sources:
            assert f"!{source}" in (ROOT / ".dockerignore").read_text().split()
            if (ROOT / source).is_dir():
                shutil.copytree(ROOT / source, self.work / target, dirs_exist_ok=True)
            else:
                shutil.copy(ROOT / source, self.work / target)

    def run(self, command):
        if command.startswith(FOR_THE_SYSTEM):
            return ""
        # For speed alone: the cache may be used, and nothing is compiled ahead.
        variables = {name: value for name, value in self.variables.items() if name != "PIP_NO_CACHE_DIR"}
        shell = ["bash", "-o", "pipefail", "-c", command]
        done = subprocess.run(
            shell, cwd=self.work, env=variables | {"PIP_COMPILE": "0"}, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
        return done.stdout

    def entrypoint(self, text):
        self.command = json.loads(text)

    def start(self, *arguments, **options):
        return subprocess.Popen([*self.command, *map(str, arguments)], cwd=self.work, env=self.variables, **options)


@pytest.fixture
def build(tmp_path):
    yield lambda *given, **arguments: Image(tmp_path / "image", *given, **arguments)
    shutil.rmtree(tmp_path / "image", ignore_errors=True)


def test_the_linters_pass():
    call("hadolint", *sorted(ROOT.glob("docker/*.Dockerfile")))
    call("actionlint", *ROOT.glob(".github/workflows/*"), cwd=ROOT)


@pytest.fixture
def services():
    flags = "--file", ROOT / "docker/compose.yaml", "--profile", "client", "config", "--format", "json"
    return json.loads(call("docker-compose", *flags).stdout)["services"]


def test_the_compose_file_makes_its_secrets_once_and_gives_them_to_every_service(services, tmp_path):
    def start(name, folder, **variables):
        """Run the service's entry point, with `env` in place of its program."""
        shell, flag, script, *rest = services[name]["entrypoint"]
        script = script.replace("$$", "$").replace("/secrets", str(folder))
        script = re.sub("exec (warmbatch|weed)", "exec env", script)
        variables = {"PATH": os.environ["PATH"], **variables}
        return subprocess.check_output([shell, flag, script, *rest], env=variables, text=True).split()

    (other := tmp_path / "other").mkdir()
    key, again, another = (start("secrets", folder)[-1] for folder in (tmp_path, tmp_path, other))
    assert re.fullmatch("WARMBATCH_API_KEY=[0-9a-f]{48}", key)
    assert again == key != another
    assert key in start("api", tmp_path, WARMBATCH_API_KEY="")
    assert "WARMBATCH_API_KEY=mine" in start("api", tmp_path, WARMBATCH_API_KEY="mine")
    password = (tmp_path / "redis.conf").read_text().split()[1]
    for name in ("controller", "worker", "client"):
        assert f"WARMBATCH_BROKER=redis://:{password}@redis:6379/0" in start(name, tmp_path)
    login = f"AWS_SECRET_ACCESS_KEY={password}"
    assert (login in start("s3", tmp_path), login in start("controller", tmp_path)) == (True, True)
    for name, service in services.items():
        assert "/secrets" in [volume["target"] for volume in service["volumes"]]
        assert name == "secrets" or "secrets" in service["depends_on"]


def test_the_compose_file_is_valid_and_listens_on_loopback(services):
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", [])} == {"127.0.0.1"}
    for name in ("api", "controller", "worker"):
        command, *arguments = services[name]["command"]
        typer.main.get_command(app).commands[command].make_context(command, arguments)
        assert (ROOT / services[name]["build"]["dockerfile"]).is_file()


def test_no_two_services_of_the_compose_file_build_one_tag(services):
    tags = [service.get("image", name) for name, service in services.items() if "build" in service]
    assert len(tags) == len(set(tags)) == 4


@pytest.mark.parametrize(("index", "has_compiler"), [("", True), ("https://a/cu126", True), ("https://a/cpu", False)])
def test_the_worker_image_has_a_compiler_with_any_cuda_build_of_torch(index, has_compiler):
    packages = re.search(r"\$\(\[.*?\)", (ROOT / "docker/worker.Dockerfile").read_text())[0]
    listed = subprocess.check_output(
        ["sh", "-c", f"echo {packages}"], env=os.environ | {"TORCH_INDEX": index}, text=True
    )
    assert ("gcc" in listed.split()) == has_compiler


@pytest.mark.slow
def test_the_services_image_has_no_torch_and_its_controller_heeds_sigterm(build, tmp_path):
    image = build("services")
    assert "torch" not in image.run("pip list")
    with (log := tmp_path / "log").open("wb") as output:
        flags = "--store", tmp_path / "store", "--broker", f"redis://127.0.0.1:{free_port()}"
        with image.start("controller", *flags, stderr=output) as controller:
            try:
                until(lambda: "Trying again" in log.read_text())
            finally:
                controller.send_signal(signal.SIGTERM)
    assert controller.returncode == 0


@pytest.mark.slow
def test_the_worker_image_answers_a_row(build, tmp_path, output, model_folder):
    """Torch comes from whatever index this machine has."""
    flags = write_batch(tmp_path / "batch.jsonl", [chat()]), "-o", output, "--model", model_folder
    image = build("worker", TORCH_INDEX="")
    image.variables["HOME"] = os.environ["HOME"]  # With the kernels that are compiled already.
    assert (image.start("run", *flags).wait(5 * TIMEOUT), len(bodies(output))) == (0, 1)


@pytest.mark.slow
def test_the_gaudi_image_leaves_its_bases_torch_in_place(build):
    """Intel's base and its DeepSpeed cannot be had everywhere, so the public torch and DeepSpeed stand for them."""
    torch, deepspeed = (
        re.search(rf"^{name}==.*", (ROOT / "constraints.txt").read_text(), re.M)[0] for name in ("torch", "deepspeed")
    )
    image = build("gaudi", [f"pip install {torch} numpy==1.26.4 setuptools wheel"], DEEPSPEED=deepspeed)
    listed = image.run("pip list --format=freeze").split()
    (own,) = (line for line in listed if line.startswith("torch=="))
    assert (own.startswith(torch), own in image.run("cat $PIP_CONSTRAINT").split()) == (True, True)
    assert {"optimum-habana==1.21.2", "transformers==4.55.4", "neural_compressor_pt==3.10", deepspeed} <= set(listed)
    assert image.start("--version").wait(TIMEOUT) == 0
