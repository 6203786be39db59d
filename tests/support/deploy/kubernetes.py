"""A real etcd and kube-apiserver on loopback. Nothing runs pods there."""

import json
import secrets
import ssl
import subprocess
import urllib.request
from contextlib import ExitStack, contextmanager
from urllib.error import HTTPError

import trustme

from support.deploy.chart import program
from support.fleet import until
from warmbatch.local.servers import free_port


class Cluster:
    def __init__(self, folder):
        self.port = free_port()
        self.token = secrets.token_hex(16)
        self.authority = trustme.CA()
        self.authority.configure_trust(context := ssl.create_default_context())
        handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
        self._opener = urllib.request.build_opener(*handlers)
        self.config = folder / "kubeconfig"
        self.authority.cert_pem.write_to_path(folder / "ca.crt")
        server = {"server": f"https://127.0.0.1:{self.port}", "certificate-authority": str(folder / "ca.crt")}
        entries = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": self.token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        }
        self.config.write_text(json.dumps({"apiVersion": "v1", "kind": "Config", "current-context": "test", **entries}))

    def request(self, path, body=None, method=None, token=None):
        """Return the reply's status and body. The status is 0 if the server cannot be reached."""
        headers = {"Authorization": f"Bearer {token or self.token}", "Content-Type": "application/json"}
        address, data = f"https://127.0.0.1:{self.port}{path}", body and json.dumps(body).encode()
        try:
            with self._opener.open(urllib.request.Request(address, data, headers, method=method), timeout=30) as reply:
                return reply.status, reply.read()
        except HTTPError as error:
            return error.code, error.read()
        except OSError as error:
            return 0, str(error)

    def ask(self, path, body=None):
        status, reply = self.request(path, body)
        assert status in (200, 201), reply
        return json.loads(reply)

    def define(self, group, version, model):
        """Create a CRD from one of cloudcoil's classes, which are generated from the operator's own CRDs."""
        schema = model.model_json_schema()
        spec = _structural(schema["properties"]["spec"], schema["$defs"])
        kind, plural = model.__name__, f"{model.__name__.lower()}s"
        whole = {"openAPIV3Schema": {"type": "object", "properties": {"spec": spec}}}
        versions = [{"name": version, "served": True, "storage": True, "schema": whole}]
        named = {"group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural}, "versions": versions}
        path = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"
        self.ask(path, {"metadata": {"name": f"{plural}.{group}"}, "spec": named})
        until(lambda: self.request(f"/apis/{group}/{version}/{plural}")[0] == 200)


def _structural(schema, definitions):
    if "$ref" in schema:
        return _structural(definitions[schema["$ref"].rpartition("/")[2]], definitions)
    if options := [each for each in schema.get("anyOf", []) if each.get("type") != "null"]:
        return _structural(options[0], definitions) if len(options) == 1 else {"x-kubernetes-int-or-string": True}
    kept = {key: schema[key] for key in ("type", "required", "enum", "minimum", "maximum") if key in schema}
    if "properties" in schema:
        kept["properties"] = {name: _structural(each, definitions) for name, each in schema["properties"].items()}
    for key in ("items", "additionalProperties"):
        if isinstance(schema.get(key), dict) and "properties" not in schema:
            kept[key] = _structural(schema[key], definitions)
    return kept or {"x-kubernetes-preserve-unknown-fields": True}


@contextmanager
def cluster_in(folder):
    cluster = Cluster(folder)
    clients, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    certificate = cluster.authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(folder / "server.crt")
    certificate.private_key_pem.write_to_path(folder / "server.key")
    (folder / "tokens.csv").write_text(f"{cluster.token},admin,1,system:masters\n")
    commands = {
        "etcd": f"--data-dir=etcd --listen-client-urls={clients} --advertise-client-urls={clients} "
        f"--listen-peer-urls={peers} --initial-advertise-peer-urls={peers} --initial-cluster=default={peers}",
        "kube-apiserver": f"--etcd-servers={clients} --bind-address=127.0.0.1 --secure-port={cluster.port} "
        "--advertise-address=127.0.0.1 --endpoint-reconciler-type=none --service-cluster-ip-range=10.96.0.0/24 "
        "--tls-cert-file=server.crt --tls-private-key-file=server.key --token-auth-file=tokens.csv "
        "--authorization-mode=RBAC --service-account-issuer=https://127.0.0.1 "
        "--service-account-key-file=server.key --service-account-signing-key-file=server.key",
    }
    with ExitStack() as stack:
        for name, flags in commands.items():
            log = stack.enter_context((folder / f"{name}.log").open("wb"))
            server = stack.enter_context(subprocess.Popen([program(name), *flags.split()], cwd=folder, stderr=log))
            stack.callback(server.kill)
        until(lambda: server.poll() is not None or cluster.request("/readyz")[0] == 200)
        assert server.poll() is None, (folder / "kube-apiserver.log").read_text()[-2000:]
        yield cluster
