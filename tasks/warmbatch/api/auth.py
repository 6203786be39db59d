"""Teams, their keys and their limits."""

import hashlib
import hmac
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, Field, TypeAdapter, ValidationError

from warmbatch.api.options import ServerOptions
from warmbatch.fleet.events import log_warning
from warmbatch.fleet.options import Priority, TeamName
from warmbatch.formats.text_files import read_text
from warmbatch.jobs.options import Count, Options
from warmbatch.storage.files.local import LocalFile
from warmbatch.storage.keys import DEFAULT_TEAM
from warmbatch.validation.problems import first_problem
from warmbatch.validation.yaml_file import ConfigError, YamlFile
from warmbatch_worker.errors import Refused

_TOP_PRIORITY = 1000


def _check_key(key: str) -> str:
    if not re.fullmatch(r"[!-~]{1,512}", key):
        raise ValueError("should be up to 512 ASCII characters, without spaces")
    return key


class _TeamEntry(Options):
    keys: Annotated[list[Annotated[str, AfterValidator(_check_key)]], Field(min_length=1, max_length=2)]
    max_priority: Priority = 0
    max_queued_rows: Count | None = None
    max_stored_bytes: Count | None = None
    max_requests_per_minute: Count | None = None


@dataclass(frozen=True)
class Team:
    name: str
    max_priority: int
    max_queued_rows: int
    max_stored_bytes: int
    max_requests_per_minute: int

    @property
    def is_default(self) -> bool:
        """Whether this is the team that owns schedules, recipes and the command line's jobs."""
        return self.name == DEFAULT_TEAM


class ApiKeys:
    def __init__(self, key: str | None, options: ServerOptions) -> None:
        self._path = options.teams
        self._default_team = default_team = Team(
            name=DEFAULT_TEAM,
            max_priority=_TOP_PRIORITY,
            max_queued_rows=options.max_queued_rows,
            max_stored_bytes=options.max_stored_bytes,
            max_requests_per_minute=options.max_requests_per_minute,
        )
        try:
            self._default_keys = {_digest(_check_key(key.strip())): default_team} if key else {}
        except ValueError as error:
            raise Refused(f"WARMBATCH_API_KEY {error}.") from None
        self._content = self._read()
        self._known = self._parse(self._content)

    def team_of(self, key: str) -> Team | None:
        self._refresh()
        given = _digest(key)  # All digests have one length and all are compared, so the time taken reveals nothing.
        matches = [team for known, team in self._known.items() if hmac.compare_digest(known, given)]
        return matches[0] if matches else None

    def _refresh(self) -> None:
        """Read the teams file again. If it is missing or wrong, the last good keys stay in force."""
        content = ""
        try:
            if (content := self._read()) != self._content:
                self._known = self._parse(content)
        except Refused as error:
            if content != self._content:
                log_warning("teams_not_read", f"{error} The earlier keys still hold.")
        self._content = content

    def _read(self) -> str:
        try:
            return read_text(LocalFile(self._path)) if self._path else ""
        except Refused as error:
            raise Refused(f"--teams: {error}") from None

    def _parse(self, content: str) -> dict[bytes, Team]:
        known = dict(self._default_keys)
        entries = _entries(content, self._path) if self._path else {}
        for name, entry in entries.items():
            team = replace(self._default_team, name=name, **entry.model_dump(exclude={"keys"}, exclude_none=True))
            for digest in map(_digest, entry.keys):
                if (other := known.get(digest)) and other.name != name:
                    raise Refused(f"The teams {other.name} and {name} have the same key; give each its own.")
                known[digest] = team
        return known


def _entries(content: str, path: Path | None) -> dict[str, _TeamEntry]:
    """Return the teams by name. No message quotes the file, which holds keys."""
    file = YamlFile(str(path), content, has_secrets=True)
    with file.with_lines():
        try:
            entries = TypeAdapter(dict[TeamName, _TeamEntry]).validate_python(file.value or {})
        except ValidationError as error:
            problem = first_problem(error.errors(), mapping="a mapping of keys to values")
            setting = problem.location[1] if len(problem.location) > 1 else None
            subject = f"`{setting}`" if setting in _TeamEntry.model_fields else "A name or a setting"
            reason = f"is not valid: it {problem.rule}" if problem.kind == "invalid" else f"is {problem.kind}"
            raise ConfigError(
                f"{subject} {reason}; write each team as "
                '`name: {keys: ["KEY"], max_priority: 0, max_queued_rows: 1000000}`.',
                *problem.location,
            ) from None
    if not entries:
        raise Refused(f"{path} names no team; add one, as in `search: {{keys: [KEY]}}`.")
    return entries


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode()).digest()
