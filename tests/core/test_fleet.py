"""`dspark status` and `dspark set` with several replicas. The engines' own are in the manual's walk."""

import itertools
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from dspark_plugin.cli import main
from dspark_plugin.commands.steering import _status
from dspark_plugin.support.servers._process import free_port


@contextmanager
def address_of(*servers):
    """It answers as each in turn, as a load balancer would. A server is its name and its rounds so far."""
    turns, changes = itertools.cycle(servers), []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            name, rounds = next(turns)
            self.reply(f'dspark_info{{policy="auto",server="{name}"}} 1\ndspark_rounds_total {rounds}\n')

        def do_POST(self):
            changes.extend(filter(None, [json.loads(self.rfile.read(int(self.headers["Content-Length"])))]))
            self.reply(json.dumps({"policy": "plain", "server": next(turns)[0]}))

        def reply(self, text):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(text.encode())

        def log_message(self, *given):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", changes
        finally:
            server.shutdown()


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(_status, "_WATCH_SECONDS", 0)


def test_each_replica_gets_a_row_and_the_change(capsys):
    with address_of(("a", 5)) as (first, to_first), address_of(("b", 10_608)) as (second, to_second):
        assert main(["status", "--url", first, "--url", second, "--json"]) == 0
        engines = json.loads(capsys.readouterr().out)["engines"]
        assert main(["set", "--url", f"{first}, {second}", "policy=plain"]) == 0
    assert [(each["url"], each["busy"], each["rounds"]) for each in engines] == [
        (first, False, 5),
        (second, False, 10_608),
    ]
    assert capsys.readouterr().out.splitlines() == [f"{url}  policy=plain" for url in (first, second)]
    assert to_first == to_second == [{"policy": "plain"}]


@pytest.mark.parametrize("command", [["status"], ["set", "policy=plain"]])
def test_it_fails_unless_every_replica_is_reached(command, capsys):
    with address_of(("a", 5)) as (url, _):
        assert main([*command, "--url", (down := f"http://127.0.0.1:{free_port()}"), "--url", url]) == 2
    out, error = capsys.readouterr()
    assert (url in out, down in out, f"FAILED at {down}" in error) == (True, False, True)


@pytest.mark.parametrize("command", [["status"], ["set", "policy=plain"]])
def test_a_load_balancer_is_noticed_and_nothing_is_changed(command, capsys):
    with address_of(("a", 5), ("a", 5), ("b", 10_608)) as (url, changes):
        assert main([*command, "--url", url]) == 2
    assert (changes, "answers as 2 servers" in capsys.readouterr().err) == ([], True)
