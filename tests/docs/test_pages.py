"""Checks the manual without running it: its links, and the commands that it shows."""

import re
import shlex
import subprocess

import pytest
import typer
import yaml

from support.deploy.chart import APIS, call
from support.manual import FENCED_BLOCK, GUIDES, PAGES, ROOT, code_blocks, page_name
from warmbatch.cli.app import app


def prose_of(page):
    return FENCED_BLOCK.sub("", page.read_text())


def anchors_of(page):
    """Return the anchors that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links_of(page):
    """Return the file and the anchor of each relative link."""
    text = re.sub(r"`[^`]*`", "", prose_of(page))
    targets = [target.partition("#") for target in re.findall(r"\]\(([^)]+)\)", text) if "://" not in target]
    return [((page.parent / path).resolve() if path else page, anchor) for path, _, anchor in targets]


def shell_lines(page):
    """Return each command line that the page shows, split into words."""
    lines = []
    for block in code_blocks(page):
        if block.language == "sh":
            lines += block.text.replace("\\\n", " ").splitlines()
        elif block.language == "console":
            lines += re.findall(r"^\$ (.*)", block.text, re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


def unknown_flags(arguments):
    command = typer.main.get_command(app)
    words = iter(arguments)
    while hasattr(command, "commands"):
        command = command.commands[next(words)]
    known = {flag for parameter in command.params for flag in (*parameter.opts, *parameter.secondary_opts)}
    return [word for word in words if re.fullmatch(r"--?[a-z][a-z0-9-]*", word) and word not in known]


def test_every_link_leads_to_a_file_and_a_heading():
    links = [(page, target, anchor) for page in PAGES for target, anchor in links_of(page)]
    broken = [
        f"{page_name(page)}: {target}#{anchor}"
        for page, target, anchor in links
        if not target.exists() or (anchor and anchor not in anchors_of(target))
    ]
    assert len(links) > 100
    assert broken == []


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    listed = {target for target, _ in links_of(index)}
    assert set((ROOT / "docs").rglob("*.md")) - listed == {index}


def test_the_pages_that_the_code_and_the_chart_name_exist():
    sources = [
        path
        for folder in ("tasks", "worker", "helm", "bench", "docker", "examples")
        for path in (ROOT / folder).rglob("*")
        if path.suffix in (".py", ".yaml", ".txt", ".tpl", ".sh")
    ]
    named = {name for path in sources for name in re.findall(r"\bdocs/[\w/-]+\.md", path.read_text())}
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_the_files_that_contributors_are_sent_to_exist():
    named = re.findall(r"`((?:tasks|worker|tests|docs)/[\w/.]+)`", (ROOT / "CONTRIBUTING.md").read_text())
    assert len(named) > 10
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_every_command_that_is_shown_exists_and_has_those_flags():
    shown = [
        (page_name(page), words[words.index("warmbatch") + 1 :])
        for page in PAGES
        for words in shell_lines(page)
        if "warmbatch" in words
    ]
    assert len(shown) > 50
    assert [(page, arguments) for page, arguments in shown if unknown_flags(arguments)] == []
    assert unknown_flags(["recipe", "run", "--preview", "--no-such-flag"]) == ["--no-such-flag"]


def test_the_blocks_that_cannot_run_here_are_valid_shell_and_name_files_that_exist():
    blocks = [block for guide in GUIDES for block in code_blocks(guide) if "not run" in block.marks]
    for block in blocks:
        subprocess.run(["bash", "-n"], input=block.text, text=True, check=True)
    dockerfiles = [name for block in blocks for name in re.findall(r"docker build -f (\S+)", block.text)]
    assert [(ROOT / name).exists() for name in dockerfiles] == [True, True]


@pytest.mark.slow
def test_the_guides_helm_command_renders_the_service_that_it_describes(tmp_path):
    guide = ROOT / "docs/guides/service.md"
    (values,) = [block.text for block in code_blocks(guide) if block.marks.get("file") == "values.yaml"]
    (tmp_path / "values.yaml").write_text(values)
    (tmp_path / "helm").symlink_to(ROOT / "helm")
    (arguments,) = [words[2:] for words in shell_lines(guide) if words[:2] == ["helm", "install"]]

    rendered = call("helm", "template", *arguments, *APIS, cwd=tmp_path).stdout
    manifests = {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(rendered) if each}
    scaler = manifests["ScaledObject", "wb-pool-llama"]["spec"]
    assert (scaler["minReplicaCount"], scaler["maxReplicaCount"], scaler["cooldownPeriod"]) == (0, 16, 1800)
    assert manifests["Ingress", "wb-api"]["spec"]["rules"][0]["host"] == "batches.example.com"

    commands = "\n".join(" ".join(words) for words in shell_lines(guide))
    images = set(re.findall(r"registry\.example\.com/[\w/:.-]+", rendered))
    assert images == set(re.findall(r"docker build .* -t (\S+)", commands))
    assert all(name in rendered for name in re.findall(r"create secret generic (\S+)", commands))
