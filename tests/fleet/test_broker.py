"""Logins, TLS and failovers, for our own client and for Celery's."""

import re
from contextlib import ExitStack, suppress
from pathlib import Path
from urllib.parse import quote

import pytest
import redis
import trustme
from kombu.exceptions import OperationalError

from support import servers
from support.fleet import TIMEOUT, Fleet, gated, plain, until, until_rows
from warmbatch import Client, Refused
from warmbatch.doctor import check_redis
from warmbatch.fleet import queues
from warmbatch.fleet.redis import redis_keys
from warmbatch.fleet.redis.broker import Broker

PASSWORD = "p@ss;w/rd+%41"
LOGIN = f":{quote(PASSWORD, safe='')}@"


@pytest.mark.parametrize(
    ("url", "said"),
    [
        ("localhost:6379", "such as redis://"),
        ("redis://:hunter2@host:port", "such as redis://"),
        ("redis://:hunter2#@host", "such as redis://"),
        ("redis://:hunter2@host/first", "such as redis://"),
        ("redis://a;redis://b", "several servers"),
        ("redis://host?ssl_ca_certs=ca.pem", "rediss:// is for TLS"),
        ("redis://host?hunter2", "unknown option"),
        ("rediss://host?ssl_cert_reqs=none", "always checked"),
        ("rediss://host?ssl_ca_certs=/no/such/file", "does not exist"),
        ("sentinel://a;sentinel://b", "master_name"),
        ("sentinel://a?master_name=m&sentinel_password=hunter2&sentinel_password_file=f", "leave one out"),
    ],
)
def test_a_wrong_address_is_refused_without_being_quoted(url, said):
    with pytest.raises(Refused, match=said) as refusal:
        Broker.at(url)
    assert "hunter2" not in str(refusal.value)


def tls_settings(folder, name="127.0.0.1"):
    """Returns a server's settings, and the file with the authority's certificate."""
    authority, certificate = trustme.CA(), folder / "server.pem"
    authority.cert_pem.write_to_path(trusted := folder / "ca.pem")
    authority.issue_cert(name).private_key_and_cert_chain_pem.write_to_path(certificate)
    files = [f"tls-cert-file {certificate}", f"tls-key-file {certificate}", f"tls-ca-cert-file {trusted}"]
    return ["port 0", "tls-port {port}", "tls-auth-clients no", "tls-replication yes", *files], trusted


@pytest.mark.slow
def test_a_job_runs_over_tls_with_a_password_that_is_never_logged(tmp_path):
    settings, trusted = tls_settings(tmp_path)
    with servers.Redis(tmp_path / "redis", *settings, f'requirepass "{PASSWORD}"') as server:
        url = f"rediss://{LOGIN}127.0.0.1:{server.port}/3?ssl_ca_certs={trusted}"
        with Fleet(tmp_path, tmp_path / "store", server, url) as fleet:
            processes = fleet.controller(), fleet.worker()
            fleet.assert_whole(fleet.submit(plain(30)))
            wrong = fleet.worker("--broker", url.replace("rd", "RD"))
            assert (wrong.wait(TIMEOUT), "refused the login" in wrong.log.read_text()) == (2, True)
            server.kill()
            until(lambda: all(process.events("redis_lost") for process in processes))
            assert not [process for process in fleet.processes if "%41" in process.log.read_text().replace("%25", "%")]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "is_trusted"), [("127.0.0.1", False), ("another.example", True)])
def test_a_certificate_from_a_stranger_or_for_another_host_is_refused(tmp_path, name, is_trusted):
    settings, trusted = tls_settings(tmp_path, name)
    with servers.Redis(tmp_path / "redis", *settings) as server:
        url = f"rediss://127.0.0.1:{server.port}" + f"?ssl_ca_certs={trusted}" * is_trusted
        with pytest.raises(Refused, match="certificate is not trusted"):
            Client(tmp_path, url).workers()
        with pytest.raises(Exception, match="CERTIFICATE_VERIFY_FAILED"):
            queues.shard_app(Broker.at(url)).connection_for_write().ensure_connection(max_retries=0)


@pytest.mark.slow
@pytest.mark.parametrize("tls", [False, True])
def test_a_job_outlives_a_sentinel_failover(tmp_path, tls):
    settings, trusted = tls_settings(tmp_path) if tls else ([], None)
    logins = [f'requirepass "{PASSWORD}"', f'masterauth "{PASSWORD}"', "repl-diskless-sync-delay 0"]
    with ExitStack() as stack:
        master = stack.enter_context(servers.Redis(tmp_path / "master", *settings, *logins))
        replica = stack.enter_context(
            servers.Redis(tmp_path / "replica", *settings, *logins, f"replicaof 127.0.0.1 {master.port}")
        )
        secure = {"ssl": tls, "ssl_ca_certs": trusted}
        state = redis.Redis("127.0.0.1", replica.port, password=PASSWORD, **secure)
        until(lambda: state.info()["master_link_status"] == "up")
        watch = [
            f"monitor main 127.0.0.1 {master.port} 1",
            f'auth-pass main "{PASSWORD}"',
            "down-after-milliseconds main 1000",
            "failover-timeout main 3000",
        ]
        lines = [*settings, "requirepass other", *(f"sentinel {line}" for line in watch)]
        sentinel = stack.enter_context(servers.Redis(tmp_path / "sentinel", *lines))
        watcher = redis.Redis("127.0.0.1", sentinel.port, password="other", **secure)
        until(lambda: watcher.sentinel_slaves("main"))

        scheme = "sentinels" if tls else "sentinel"
        (password := tmp_path / "password").write_text(PASSWORD)
        url = f"{scheme}://{LOGIN * tls}127.0.0.1:{servers.free_port()};{scheme}://127.0.0.1:{sentinel.port}/1"
        (sentinel_password := tmp_path / "sentinel-password").write_text("other\n")
        if tls:
            url += f"?master_name=main&sentinel_password=other&ssl_ca_certs={trusted}"
        else:
            url += f"?master_name=main&sentinel_password_file={sentinel_password}&password_file={password}"
        fleet = stack.enter_context(Fleet(tmp_path, tmp_path / "store", master, url))
        fleet.controller()
        worker, job = fleet.worker("--max-num-seqs", 10), fleet.submit(gated(60))
        until_rows(job, 10)
        master.kill()
        fleet.open_gate()
        fleet.assert_whole(job)
        assert (state.info()["role"], len(worker.events("worker_ready"))) == ("master", 1)


@pytest.mark.parametrize("tls", [False, True])
def test_open_connections_leave_a_server_that_has_become_a_replica(tmp_path, tls):
    settings, trusted = tls_settings(tmp_path) if tls else ([], None)
    with (
        servers.Redis(tmp_path / "old", *settings) as old,
        servers.Redis(tmp_path / "new", *settings) as new,
        servers.movable_address(old.port) as address,
    ):
        url = (
            f"rediss://127.0.0.1:{address.port}?ssl_ca_certs={trusted}" if tls else f"redis://127.0.0.1:{address.port}"
        )
        broker = Broker.at(url)
        for_commands, for_pipelines, for_scripts, app = *(broker.client() for _ in range(3)), queues.shard_app(broker)

        def send():
            app.send_task("task", queue="queue", declare=[])

        def write():
            for_commands.set("command", 1)
            for_pipelines.pipeline().incr("pipeline").execute()
            for_scripts.eval("return redis.call('SET', KEYS[1], 1)", 1, "script")

        write()
        send()
        address.target_port = new.port
        secure = {"ssl": tls, "ssl_ca_certs": trusted}
        redis.Redis("127.0.0.1", old.port, **secure).replicaof("127.0.0.1", new.port)
        write()
        with suppress(OperationalError):  # The controller sends a message again in its next pass.
            send()
        send()
        primary = redis.Redis("127.0.0.1", new.port, **secure)
        assert (primary.mget("command", "pipeline", "script"), primary.llen("queue") > 0) == ([b"1"] * 3, True)


@pytest.mark.slow
def test_jobs_outlive_a_failover_without_sentinel(tmp_path):
    with (
        servers.Redis(tmp_path / "old") as old,
        servers.Redis(tmp_path / "new") as new,
        servers.movable_address(old.port) as address,
        Fleet(tmp_path, tmp_path / "store", old, f"redis://127.0.0.1:{address.port}/0") as fleet,
    ):
        fleet.controller()
        worker, job = fleet.worker("--max-num-seqs", 10), fleet.submit(gated(60))
        until_rows(job, 10)
        address.target_port = new.port
        fleet.redis.replicaof("127.0.0.1", new.port)
        fleet.open_gate()
        fleet.assert_whole(job)
        fleet.assert_whole(fleet.submit(plain(20)))
        assert len(worker.events("worker_ready")) == 1


def test_a_user_without_a_password_is_celerys_user_too(tmp_path):
    with servers.Redis(tmp_path / "redis", "user batches on nopass ~* +@all") as server:
        broker = Broker.at(f"redis://batches@127.0.0.1:{server.port}")
        with queues.shard_app(broker).connection_for_write() as connection:
            assert connection.default_channel.client.acl_whoami() == broker.client().acl_whoami() == "batches"


@pytest.mark.slow
def test_the_manuals_acl_is_enough_for_a_fleet(tmp_path):
    manual = (Path(__file__).parents[2] / "docs/reference/fleet/operations.md").read_text()
    rule = re.search(r"^ACL SETUSER (.*)$", manual, re.MULTILINE)[1]
    with servers.Redis(tmp_path / "redis", f"user {rule}") as server:
        url = f"redis://warmbatch:PASSWORD@127.0.0.1:{server.port}/1"
        with Fleet(tmp_path, tmp_path / "store", server, url) as fleet:
            fleet.controller()
            fleet.worker()
            fleet.assert_whole(fleet.submit(plain(30)))
            assert "runs scripts" in check_redis(url)
            assert fleet.redis.execute_command("ACL", "LOG") == []


def test_every_key_is_one_that_the_manuals_acl_allows():
    members = [member for name, member in vars(redis_keys).items() if not name.startswith("_")]
    names = [each(*["x"] * each.__code__.co_argcount) if callable(each) else each for each in members]
    assert names
    assert [name for name in names if not name.startswith("warmbatch")] == []
