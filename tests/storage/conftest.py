import os
import uuid

import boto3
import pytest

from support import servers


@pytest.fixture(scope="session")
def minio_port(tmp_path_factory):
    with servers.minio(tmp_path_factory.mktemp("minio")) as port:
        yield port


@pytest.fixture
def s3(minio_port, monkeypatch):
    """A proxy before a fresh bucket. Set its `fault`; its `client` goes around it."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    with servers.proxy(minio_port) as proxy:
        variables = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{proxy.server_port}",
            "AWS_ACCESS_KEY_ID": servers.ACCESS_KEY,
            "AWS_SECRET_ACCESS_KEY": servers.SECRET_KEY,
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_EC2_METADATA_DISABLED": "true",
            "no_proxy": "127.0.0.1",
        }
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        proxy.client = boto3.session.Session().client("s3", endpoint_url=f"http://127.0.0.1:{minio_port}")
        proxy.bucket = uuid.uuid4().hex
        proxy.url = f"s3://{proxy.bucket}"
        proxy.client.create_bucket(Bucket=proxy.bucket)
        proxy.content = lambda key: proxy.client.get_object(Bucket=proxy.bucket, Key=key)["Body"].read()
        yield proxy
