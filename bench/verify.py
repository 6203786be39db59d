"""On a machine with a card: run `doctor` and the device tests, time each engine on your sample, and write a report.

Flags that are not listed here, such as --model or --quantize, go to `warmbatch run`.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

ROOT = Path(__file__).parents[1]
ENGINES = {
    "hpu": ["padded", "padded --hpu-mode compile", "planned", "planned --hpu-mode graphs"],
    "cuda": ["padded", "planned", "planned --static-shapes"],
    "cpu": ["padded", "planned"],
}


def python(*arguments: object) -> subprocess.CompletedProcess:
    print("$ python", *arguments, file=sys.stderr, flush=True)
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)


def last_line(done: subprocess.CompletedProcess) -> str:
    return (done.stderr.strip() or done.stdout.strip() or f"exit status {done.returncode}").splitlines()[-1]


def time_engine(sample: Path, engine: str, flags: list[str]) -> dict | str:
    """The statistics, or why there are none. Each run has a store of its own, so that none resumes another."""
    with tempfile.TemporaryDirectory() as folder:
        files = "-o", Path(folder, "out.jsonl"), "--stats", (stats := Path(folder, "stats.json"))
        done = python("-m", "warmbatch", "run", sample, *flags, *files, "--engine", *engine.split())
        return json.loads(stats.read_text()) if stats.exists() else last_line(done)


def race(sample: Path, engines: list[str], flags: list[str], rounds: int) -> tuple[list[str], bool]:
    """The report's lines, and whether any engine won."""
    runs: dict[str, list[dict]] = {engine: [] for engine in engines}
    refusals: dict[str, str] = {}
    for engine in engines * rounds:
        if engine not in refusals:
            outcome = time_engine(sample, engine, flags)
            if isinstance(outcome, str):
                refusals[engine] = outcome
            else:
                runs[engine].append(outcome)
    finished = {engine: own for engine, own in runs.items() if engine not in refusals}
    seconds = {engine: median(stats["seconds"]["run"] for stats in own) for engine, own in finished.items()}
    lines = ["| --engine | Seconds | Generated tokens/s | Start-up seconds | Failed rows |", "|---|---|---|---|---|"]
    for engine, (first, *_) in finished.items():
        rate, start = first["tokens"]["completion"] / seconds[engine], first["seconds"]["startup"]
        lines.append(f"| {engine} | {seconds[engine]:.2f} | {rate:,.0f} | {start:.0f} | {first['rows']['failed']} |")
    lines += ["", *(f"- `--engine {engine}` did not run: {why}" for engine, why in refusals.items()), ""]
    # An engine does not win by failing rows that another answers.
    answered = {engine: own[0]["rows"]["succeeded"] for engine, own in finished.items()}
    if fair := [engine for engine, rows in answered.items() if rows and rows == max(answered.values())]:
        return [*lines, f"**The fastest is `--engine {min(fair, key=seconds.__getitem__)}`.**"], True
    return [*lines, "**No engine answered a row.**"], False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("sample", type=Path, help="a few hundred of your own rows")
    parser.add_argument("--report", type=Path, default=Path("report.md"))
    parser.add_argument("--rounds", type=int, choices=range(1, 10), default=1)
    parser.add_argument("--tests", metavar="EXPRESSION", default="", help="only the tests that pytest's -k selects")
    options, flags = parser.parse_known_args()
    if not options.sample.exists():
        parser.error(f"{options.sample} does not exist")
    checked = python("-m", "warmbatch", "doctor", "--json")
    if not checked.stdout:
        sys.exit(last_line(checked))
    findings = {each["check"]: each for each in json.loads(checked.stdout) if each["state"] != "skipped"}
    device = findings["device"]["message"].partition(":")[0]
    report = ["# warmbatch on this machine", ""]

    def add(*lines: str) -> None:
        report.extend([*lines, ""])
        options.report.write_text("\n".join(report), encoding="utf-8")

    add(*(f"- {name} ({each['state']}): {each['message']}" for name, each in findings.items()))
    if device not in ENGINES:
        sys.exit(findings["device"]["message"])
    timings, has_winner = race(options.sample, ENGINES[device], flags, options.rounds)
    add("## Engines", "", f"On `{options.sample}` with `{' '.join(flags) or 'no flags'}`.", "", *timings)
    tests = [ROOT / "tests/devices", ROOT / "tests/engines"]
    tested = python("-m", "pytest", "-m", "device", "-k", options.tests, "-q", "-rA", "--tb=short", *tests)
    summary = (tested.stdout + tested.stderr).strip().splitlines()
    note = ["There is no card, so they were skipped.", ""] * (device == "cpu")
    add("## Device tests", "", *note, *(f"    {line}" for line in summary))
    print(f"{timings[-1]}\nDevice tests: {summary[-1]}\nThe report is in {options.report}.")
    sys.exit(0 if has_winner and not (checked.returncode or tested.returncode) else 1)


if __name__ == "__main__":
    main()
