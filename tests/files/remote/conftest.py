"""Real servers, started by the tests on loopback only."""

import os
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def _quick(quick_network):
    pass


@pytest.fixture(scope="session")
def _s3_endpoint():
    pytest.importorskip("s3fs")
    server = pytest.importorskip("moto.server").ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", endpoint)
        patch.setenv("AWS_ACCESS_KEY_ID", "test")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "test")
        patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        yield endpoint
    server.stop()


class Bucket:
    def __init__(self, endpoint):
        self.client = pytest.importorskip("boto3").client("s3", endpoint_url=endpoint)
        self.name = f"b{os.urandom(6).hex()}"
        self.url = f"s3://{self.name}"
        self.client.create_bucket(Bucket=self.name)

    def put(self, key, path=None):
        self.client.put_object(Bucket=self.name, Key=key, Body=Path(path or key).read_bytes())

    def get(self, key):
        return self.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def listing(self):
        found = self.client.list_objects_v2(Bucket=self.name).get("Contents", ())
        return sorted(item["Key"] for item in found)


@pytest.fixture
def bucket(_s3_endpoint):
    made = Bucket(_s3_endpoint)
    yield made
    made.client.close()
