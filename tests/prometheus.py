"""A real Prometheus, scraping a real engine, with the shipped rules and dashboard."""

import json
import math
import re
import shutil
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlencode

import pytest

from dspark_plugin.support import EngineError
from dspark_plugin.support.servers._process import EngineServer, free_port
from tests.support import ROOT, eventually, write_json

RULES, DASHBOARD = (ROOT / "examples/monitoring" / name for name in ("alerts.yml", "dashboard.json"))
PROGRAM = shutil.which("prometheus") or shutil.which("prometheus", path=ROOT / ".venvs/prometheus/bin")
needs_prometheus = pytest.mark.skipif(not PROGRAM, reason="neither prometheus nor micromamba is on the path")


class Prometheus(EngineServer):
    def api(self, route, **query):
        return json.loads(self.get(f"/api/v1/{route}?{urlencode(query)}"))["data"]

    def values(self, expression):
        return [float(series["value"][1]) for series in self.api("query", query=expression)["result"]]

    def alerts(self):
        """Pending or firing."""
        return {alert["labels"]["alertname"] for alert in self.api("alerts")["alerts"]}

    def scraping(self):
        with suppress(EngineError):
            return self.values("dspark_steps_total")
        return False


@contextmanager
def prometheus(engine):
    target = {"job_name": "engine", "static_configs": [{"targets": [engine.url.removeprefix("http://")]}]}
    often = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    with tempfile.TemporaryDirectory() as folder, open(log := Path(folder, "log"), "w") as output:
        config = {"global": often, "rule_files": [str(RULES)], "scrape_configs": [target]}
        address = f"127.0.0.1:{free_port()}"
        flags = f"--config.file={write_json(Path(folder, 'c.yml'), config)}", f"--web.listen-address={address}"
        with subprocess.Popen([PROGRAM, *flags], cwd=folder, stdout=output, stderr=output) as process:
            try:
                running = Prometheus(f"http://{address}", process.pid, log)
                eventually(lambda: running.scraping() or process.poll() is not None)
                assert process.poll() is None, running.log()
                yield running
            finally:
                process.kill()


def check_dashboard_and_rules(engine, traffic):
    """Under healthy traffic every panel has figures, and no rule finds a fault."""
    panels = json.loads(DASHBOARD.read_text())["panels"]
    queries = [query["expr"] for panel in panels for query in panel["targets"]]
    with prometheus(engine) as running:
        traffic()
        rounds = engine.counters()["dspark_rounds_total"]
        eventually(lambda: running.values("sum(dspark_rounds_total)") == [rounds])
        for query in queries:
            for_model = query.replace("$model", ".*").replace("$__rate_interval", "10m")
            assert running.values(for_model.replace("$instance", "another")) == [], query
            values = running.values(for_model.replace("$instance", engine.url.removeprefix("http://")))
            # These servers learn no costs, so they cannot know their speed-up.
            assert any(math.isnan(value) if "speedup" in query else value >= 0 for value in values), query
        [group] = running.api("rules")["groups"]
        for rule in group["rules"]:
            assert rule["health"] == "ok", rule
            assert all(running.values(name) for name in re.findall(r"dspark_\w+(?:{.*?})?", rule["query"])), rule
        assert not running.alerts() & {"DSparkAcceptanceCollapsed", "DSparkDrafterGivesNaN", "DSparkControllerErrors"}
