"""Temporary Prometheus and Alertmanager servers on 127.0.0.1, and promtool."""

import shutil
import subprocess
import tempfile
from pathlib import Path

import httpx
import yaml

from tests.support.servers import find_free_port, find_program, wait_until


class Prometheus:
    """Targets and Alertmanagers are given as `host:port`. It scrapes every second, starting after about 6 s."""

    def __init__(self, targets, rule_files=(), alertmanagers=(), job="recall-monitor"):
        self.address = f"127.0.0.1:{find_free_port()}"
        self._config = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "scrape_configs": [{"job_name": job, "static_configs": [{"targets": list(targets)}]}],
            "rule_files": [str(Path(file).resolve()) for file in rule_files],
            "alerting": {"alertmanagers": [{"static_configs": [{"targets": list(alertmanagers)}]}]},
        }

    def __enter__(self):
        executable = find_program("prometheus")
        self._directory = tempfile.TemporaryDirectory()
        directory = Path(self._directory.name)
        (directory / "prometheus.yml").write_text(yaml.safe_dump(self._config))
        self._client = httpx.Client(base_url=f"http://{self.address}", trust_env=False, timeout=30)
        self._process = subprocess.Popen(
            [
                executable,
                f"--config.file={directory / 'prometheus.yml'}",
                f"--storage.tsdb.path={directory / 'data'}",
                f"--web.listen-address={self.address}",
                "--rules.alert.resend-delay=1s",
                "--log.level=warn",
            ]
        )
        try:
            wait_until(lambda: self._client.get("/-/ready").is_success)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()
        self._client.close()
        self._directory.cleanup()

    def call_api(self, path, **parameters):
        """Return the `data` of a call to /api/v1/PATH."""
        response = self._client.get(f"/api/v1/{path}", params=parameters).json()
        assert response["status"] == "success", response
        return response["data"]

    def run_query(self, expression):
        """Return the labels and value of each series of an instant query."""
        result = self.call_api("query", query=expression)["result"]
        return [(series["metric"], float(series["value"][1])) for series in result]


def run_promtool(*arguments, stdin=b""):
    """Run promtool and assert that its exit status is 0."""
    result = subprocess.run([find_program("promtool"), *map(str, arguments)], input=stdin, capture_output=True)
    assert result.returncode == 0, (result.stdout + result.stderr).decode()


class Alertmanager:
    """Forwards each alert to `webhook_url` without grouping or delay."""

    def __init__(self, webhook_url=None):
        self.program = shutil.which("alertmanager") or find_program("prometheus-alertmanager")
        self.port = find_free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.directory = Path(tempfile.mkdtemp(prefix="recall-monitor-alertmanager-"))
        webhooks = [{"url": webhook_url, "send_resolved": True}] if webhook_url else []
        config = {
            "route": {"receiver": "hook", "group_by": ["..."], "group_wait": "0s", "group_interval": "1s"},
            "receivers": [{"name": "hook", "webhook_configs": webhooks}],
        }
        (self.directory / "config.yml").write_text(yaml.safe_dump(config))

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self.directory)

    def start(self):
        command = [
            self.program,
            f"--config.file={self.directory / 'config.yml'}",
            f"--storage.path={self.directory}",
            f"--web.listen-address=127.0.0.1:{self.port}",
            "--cluster.listen-address=",
        ]
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        try:
            wait_until(lambda: httpx.get(f"{self.url}/-/ready").is_success)
        except BaseException:
            self.stop()
            raise

    def stop(self):
        """Kill the process. This discards its alerts, which are only in memory."""
        self.process.kill()
        self.process.wait()

    def get_firing_alerts(self):
        return httpx.get(f"{self.url}/api/v2/alerts").raise_for_status().json()
