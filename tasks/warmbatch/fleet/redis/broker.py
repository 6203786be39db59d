"""One Redis address, read once for both of its users: our own client and Celery's."""

import socket
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import SplitResult, parse_qsl, quote, unquote, urlsplit

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry
from redis.sentinel import Sentinel

from warmbatch.errors import BrokerError
from warmbatch.fleet.redis.failover import PrimaryConnection, PrimaryTlsConnection
from warmbatch.secret_files import SecretFiles
from warmbatch_worker.errors import Refused, WarmbatchError, first_line
from warmbatch_worker.options import option_name

_PORTS = {"redis": 6379, "rediss": 6379, "sentinel": 26379, "sentinels": 26379}
_TLS_FILES = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
_SENTINEL_OPTIONS = ("master_name", "sentinel_username", "sentinel_password", "sentinel_password_file")
# Without these, a server that vanishes hangs a call, or leaves an idle worker on a dead connection for hours.
_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3}
_SOCKET = {
    "socket_timeout": 5,
    "socket_connect_timeout": 3,
    "socket_keepalive": True,
    "socket_keepalive_options": {getattr(socket, name): n for name, n in _KEEPALIVE.items() if hasattr(socket, name)},
}


class FileLogin(redis.CredentialProvider):
    """Reads the password from its file for each new connection. A connection that is open stays logged in."""

    def __init__(self, username: str | None, path: Path) -> None:
        self._username = username
        self._file = SecretFiles(path.parent, path.name)

    def get_credentials(self) -> tuple[str] | tuple[str, str]:
        (password,) = self._file.current()
        return (self._username, password) if self._username else (password,)


class CeleryLogin(redis.CredentialProvider):
    """Celery takes only the name of a class, which it calls without arguments. A process has one broker."""

    source: FileLogin

    def get_credentials(self) -> tuple[str] | tuple[str, str]:
        return self.source.get_credentials()


@dataclass(frozen=True)
class Broker:
    scheme: str
    servers: list[tuple[str, int]]
    database: int
    username: str | None
    password: str | None = field(repr=False)
    options: dict[str, str] = field(repr=False)

    @classmethod
    def at(cls, url: str) -> "Broker":
        """Parse and check an address. No message quotes it, because it may hold a password."""
        try:
            parts = [urlsplit(part) for part in url.strip().split(";")]
            scheme = parts[0].scheme
            servers = [(_host(part, scheme), part.port or _PORTS[scheme]) for part in parts]
            database = int(next((part.path[1:] for part in parts if part.path[1:]), 0))
        except (ValueError, KeyError):
            raise Refused(
                f"{option_name('broker')} must be an address such as redis://:PASSWORD@host:6379/0, rediss://… for "
                "TLS, or sentinel://a:26379;sentinel://b:26379/0?master_name=NAME, with a password's punctuation "
                "%-encoded."
            ) from None
        username = next((unquote(part.username) for part in parts if part.username), None)
        password = next((unquote(part.password) for part in parts if part.password), None)
        options = {name: value for part in parts for name, value in parse_qsl(part.query.replace("+", "%2B"), True)}
        broker = cls(
            scheme=scheme, servers=servers, database=database, username=username, password=password, options=options
        )
        broker._check()
        return broker

    def __str__(self) -> str:
        return ";".join(f"{self.scheme}://{_address(*server)}/{self.database}" for server in self.servers)

    def client(self) -> redis.Redis:
        settings: dict[str, Any] = {"db": self.database, **_SOCKET, **self._tls}
        if self._tls:
            settings["ssl"] = True
        if "password_file" in self.options:
            settings["credential_provider"] = self._file_login()
        else:
            settings |= {"username": self.username, "password": self.password}
        settings["retry"] = Retry(NoBackoff(), 1)  # This covers a pooled connection that a restart has closed.
        if not self.has_sentinels:
            client = redis.Redis(*self.servers[0], **settings)
            client.connection_pool.connection_class = PrimaryTlsConnection if self._tls else PrimaryConnection
            return client
        sentinels = Sentinel(self.servers, sentinel_kwargs=self._sentinel_settings, **settings)
        master: redis.Redis = sentinels.master_for(self.options["master_name"])
        return master

    def celery_settings(self, **transport: Any) -> dict[str, Any]:
        scheme = "sentinel" if self.has_sentinels else "redis"
        if self.has_sentinels:
            transport |= {"master_name": self.options["master_name"], "sentinel_kwargs": self._sentinel_settings}
        login = query = ""
        if "password_file" in self.options:
            CeleryLogin.source = self._file_login()
            query = f"?credential_provider={__name__}.{CeleryLogin.__name__}"
        elif self.username or self.password:
            login = f"{quote(self.username or '', safe='')}:{quote(self.password or '', safe='')}@"
        return {
            "broker_url": ";".join(f"{scheme}://{login}{_address(*at)}/{self.database}{query}" for at in self.servers),
            "broker_use_ssl": self._tls,
            "broker_transport_options": _SOCKET | transport,
        }

    def explain(self, error: Exception) -> WarmbatchError:
        """Return the error to show for one of Redis's. It is a refusal if waiting would not help."""
        what = f"Cannot use Redis at {self}"
        if isinstance(error, redis.AuthenticationError) or "AuthenticationError" in str(error):
            return Refused(f"{what}: it refused the login; check the user and password in {option_name('broker')}.")
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            reason = str(error).partition("certificate verify failed: ")[2].partition(" (")[0].rstrip(".")
            return Refused(f"{what}: its certificate is not trusted ({reason}); check the host and ?ssl_ca_certs=FILE.")
        return BrokerError(f"{what}: {first_line(error)}; check the server and {option_name('broker')}.")

    @property
    def has_sentinels(self) -> bool:
        return self.scheme.startswith("sentinel")

    @property
    def _tls(self) -> dict[str, Any]:
        if self.scheme not in ("rediss", "sentinels"):
            return {}
        files = {name: self.options[name] for name in _TLS_FILES if name in self.options}
        return {"ssl_cert_reqs": ssl.CERT_REQUIRED, "ssl_check_hostname": True, **files}

    @property
    def _sentinel_settings(self) -> dict[str, Any]:
        username = self.options.get("sentinel_username")
        login: dict[str, Any] = {"username": username, "password": self.options.get("sentinel_password")}
        if "sentinel_password_file" in self.options:
            login = {"credential_provider": FileLogin(username, Path(self.options["sentinel_password_file"]))}
        return {**_SOCKET, **login, **self._tls, "ssl": bool(self._tls), "retry": Retry(NoBackoff(), 0)}

    def _file_login(self) -> FileLogin:
        return FileLogin(self.username, Path(self.options["password_file"]))

    def _check(self) -> None:
        known: list[str] = []
        if self._tls:
            known += ["ssl_cert_reqs", *_TLS_FILES]
        if self.has_sentinels:
            known += _SENTINEL_OPTIONS
        known.append("password_file")
        if self.options.keys() - known:
            allowed = f"only {', '.join(known)}"
            if not self._tls:
                allowed += "; rediss:// is for TLS"
            raise Refused(f"{option_name('broker')} has an unknown option: {self.scheme}:// takes {allowed}.")
        if self.options.get("ssl_cert_reqs", "required") not in ("required", "CERT_REQUIRED"):
            raise Refused(
                f"Certificates are always checked; in {option_name('broker')}, replace ssl_cert_reqs with "
                "ssl_ca_certs=FILE."
            )
        for name in _TLS_FILES:
            if name in self.options and not Path(self.options[name]).is_file():
                raise Refused(f"The {name} file in {option_name('broker')} does not exist; check its path.")
        if "password_file" in self.options and self.password:
            raise Refused(f"{option_name('broker')} has both a password and a password_file; leave one out.")
        if {"sentinel_password", "sentinel_password_file"} <= self.options.keys():
            raise Refused(
                f"{option_name('broker')} has both a sentinel_password and a sentinel_password_file; leave one out."
            )
        if self.has_sentinels and "master_name" not in self.options:
            raise Refused(
                f"A Sentinel address needs the master's name; end {option_name('broker')} with ?master_name=NAME."
            )
        if len(self.servers) > 1 and not self.has_sentinels:
            raise Refused(f"{option_name('broker')} names several servers, which only sentinel:// can; give one.")


def _host(part: SplitResult, scheme: str) -> str:
    if not part.hostname or part.scheme != scheme or part.fragment:
        raise ValueError
    return part.hostname


def _address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
