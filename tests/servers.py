"""A real `onnxd serve` on a site's outbox, on loopback."""

import json
import os
import subprocess
import sys
import urllib.error
import urllib.request
from contextlib import contextmanager
from typing import NamedTuple

import openai
from prometheus_client.parser import text_string_to_metric_families

from sites import wait_for


class Reply(NamedTuple):
    status: int
    body: object
    version: str | None


class Server:
    def __init__(self, process, log, key):
        self.process, self.log, self.key = process, log, key
        wait_for(lambda: self.logged("serving") or process.poll() is not None, 60)
        assert process.poll() is None, log.read_text()
        self.url = self.logged("serving")[0]["url"]
        self.port = int(self.url.rpartition(":")[2])
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key or "none", max_retries=0)

    def logged(self, event):
        lines = self.log.read_text().split("\n")[:-1]
        entries = (json.loads(line) for line in lines if line.startswith("{"))
        return [entry for entry in entries if entry["event"] == event]

    def send(self, path, body=None, **headers):
        """As `curl -d` sends it, with the content type of a form."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        if self.key:
            headers = {"Authorization": f"Bearer {self.key}"} | headers
        try:
            reply = urllib.request.urlopen(urllib.request.Request(self.url + path, data, headers))
        except urllib.error.HTTPError as error:
            reply = error
        with reply:
            is_json = reply.headers.get_content_type() == "application/json"
            content = json.load(reply) if is_json else reply.read().decode()
            return Reply(reply.status, content, reply.headers["X-Model-Version"])

    def predict(self, model, instances, **parameters):
        body = {"instances": instances, "parameters": parameters}
        return self.send(f"/v1/models/{model}:predict", body)

    def metric(self, name, **labels):
        return sum(
            sample.value
            for family in text_string_to_metric_families(self.send("/metrics").body)
            for sample in family.samples
            if sample.name == f"onnxd_serve_{name}" and sample.labels.items() >= labels.items()
        )


@contextmanager
def serving(site, limits="", key=""):
    """It gets a configuration of its own, in which only the outbox exists."""
    folder = site.root / f"server-{len(list(site.root.glob('server-*')))}"
    folder.mkdir()
    (folder / "config.toml").write_text(f'[paths]\noutbox = "{site.outbox}"\n[serve]\n{limits}')
    command = [sys.executable, "-m", "onnxd", "serve", "--port", "0"]
    with (folder / "log").open("w") as log:
        environment = os.environ | {"ONNXD_API_KEY": key}
        process = subprocess.Popen(command, cwd=folder, stderr=log, env=environment)
    try:
        yield Server(process, folder / "log", key)
    finally:
        process.terminate()
        process.wait(60)
