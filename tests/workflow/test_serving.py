"""A real server in a child process, on a free port of 127.0.0.1."""

import contextlib
import http.client
import json
import re
import signal
import socket
import time

import pytest

pytest.importorskip("fastapi")
pytest.importorskip("uvicorn")

from bayesian_transformer._data.errors import DataError
from bayesian_transformer._workflow.serving import address, limits, serve
from benchmarks import serve_throughput
from tests import processes
from tests.workflow.stand_in_server import answer

JSON = {"Content-Type": "application/json"}
SECRET = "zebra-" + "crossing"  # in two parts, as a traceback quotes source lines
TOKEN = "open-sesame"


class Server:
    def __init__(self, folder, *settings, **environment):
        self.folder, self.connections = folder, []
        module = "tests.workflow.stand_in_server"
        self.process = processes.start("-m", module, folder, *settings, **environment)
        for line in self.process.stdout:
            if found := re.match(r"Serving on http://127.0.0.1:(\d+)", line):
                self.port = int(found[1])
                return
        raise AssertionError("the server did not start")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for connection in self.connections:
            connection.close()
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()

    def send(self, body=None, headers=JSON, path="/predict"):
        """Does not wait for the reply. A list is the texts."""
        body = json.dumps({"inputs": body}) if isinstance(body, list) else body
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        self.connections.append(connection)
        connection.request("GET" if body is None else "POST", path, body, headers)
        return connection

    def ask(self, *args, **kwargs):
        return reply(self.send(*args, **kwargs))

    def settle(self):
        """Once these are answered, the server has seen all that was sent before."""
        for _ in range(3):
            assert self.ask(path="/health") == (200, {"status": "ok"})

    def batches(self):
        lines = (self.folder / "batches").read_text().split("\n")[:-1]
        return [json.loads(line) for line in lines]

    @contextlib.contextmanager
    def busy(self, texts=("hold",)):
        """Keeps the worker in a batch, which is then the first on record."""
        (self.folder / "batches").write_text("")
        (self.folder / "hold").touch()
        try:
            held = self.send(list(texts))
            wait_until(self.batches)
            yield held
        finally:
            (self.folder / "hold").unlink()


def reply(connection):
    response = connection.getresponse()
    return response.status, json.loads(response.read())


def answered(texts):
    return 200, [answer(text) for text in texts]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.fixture(scope="module", autouse=True)
def no_token():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv(address.TOKEN_VARIABLE, raising=False)
        yield


@pytest.fixture(scope="module")
def server(tmp_path_factory, no_token):
    with Server(tmp_path_factory.mktemp("open")) as running:
        yield running


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    folder, environment = tmp_path_factory.mktemp("guarded"), {address.TOKEN_VARIABLE: TOKEN}
    with Server(folder, "BODY_SECONDS=1", **environment) as running:
        yield running


@pytest.mark.parametrize(
    "texts",
    [[], [""], ["a", "été 😀", "\0"], [f"t{i}" for i in range(limits.REQUEST_TEXTS)]],
    ids=len,
)
def test_each_text_is_answered_in_order(server, texts):
    assert server.ask(texts) == answered(texts)


def test_a_byte_order_mark_and_a_charset_pass(server):
    body = '{"inputs": ["é"]}'.encode("utf-8-sig")
    assert server.ask(body, {"Content-Type": "Application/JSON; charset=utf-8"}) == answered("é")


def test_the_docs_describe_the_model(server, guarded):
    assert server.send(path="/docs").getresponse().status == 200
    operation = server.ask(path="/openapi.json")[1]["paths"]["/predict"]["post"]
    schema = operation["responses"]["200"]["content"]["application/json"]["schema"]
    assert schema["items"]["properties"] == {
        "prediction": {"type": "string"},
        "confidence": {"anyOf": [{"type": "number"}, {"type": "null"}]},
        "tags": {"type": "array", "items": {"type": "string"}},
    }
    inputs = operation["requestBody"]["content"]["application/json"]["schema"]["properties"]
    assert inputs["inputs"]["maxItems"] == limits.REQUEST_TEXTS and not operation["security"]
    docs = guarded.ask(path="/openapi.json")[1]
    assert docs["paths"]["/predict"]["post"]["security"] == [{"bearer": []}]
    assert docs["components"]["securitySchemes"]["bearer"]["scheme"] == "bearer"


def test_waiting_requests_share_a_batch(server):
    requests = [[f"a{i}", f"b{i}"] for i in range(32)]
    with server.busy():
        sent = [server.send(texts) for texts in requests]
        server.settle()
    assert [reply(x) for x in sent] == [answered(texts) for texts in requests]
    assert [len(batch) for batch in server.batches()] == [1, 64]


def test_a_large_request_takes_turns_with_a_small_one(server):
    large = ["hold", *["x" * limits.TEXT_CHARACTERS] * 4]
    with server.busy(large) as held:
        small = server.send(["small"])
        server.settle()
    assert reply(small) == answered(["small"]) and reply(held) == answered(large)
    assert server.batches()[1][0] == "small"


@pytest.mark.parametrize("bad", ["raise", "panic", "drop", "unfit"])
def test_one_bad_request_fails_alone(server, bad):
    with server.busy():
        sent = [server.send(texts) for texts in (["a"], ["b", bad], ["c"])]
        server.settle()
    first, second, third = map(reply, sent)
    assert (first, second[0], third) == (answered("a"), 500, answered("c"))


def test_a_client_that_has_gone_costs_no_work(server):
    with server.busy(["hold", *["begun"] * 900]) as held:
        waiting = server.send(["waiting"])
        server.settle()
        held.close()
        waiting.close()
        server.settle()
    assert server.ask(["next"]) == answered(["next"])
    assert server.batches()[1:] == [["next"]]


@pytest.mark.parametrize(
    ("texts", "fitting"), [(["a"] * 1000, 3), (["a" * limits.TEXT_CHARACTERS] * 40, 2)], ids=[1, 2]
)
def test_a_full_queue_refuses_and_recovers(server, texts, fitting):
    with server.busy():
        sent = [server.send(texts) for _ in range(fitting)]
        for _ in range(10):  # A large body arrives over many turns of the server's loop.
            server.settle()
        refused = server.send(texts).getresponse()
        assert (refused.status, refused.getheader("Retry-After")) == (429, "1")
        sent.pop().close()
        server.settle()
        sent.append(server.send(texts))
        server.settle()
    assert [reply(x) for x in sent] == [answered(texts)] * fitting


BAD_BODIES = {
    "empty": ("", "Invalid JSON"),
    "plain": (SECRET, "Invalid JSON"),
    "not utf-8": (f'{{"inputs": ["é{SECRET}"]}}'.encode("latin-1"), "Invalid JSON"),
    "high surrogate": ([SECRET + "\ud83d"], "Invalid JSON"),
    "low surrogate": (["\ude00" + SECRET], "Invalid JSON"),
    "deep": ("[" * 100_000, "Invalid JSON"),
    "bare list": (json.dumps([SECRET]), "object"),
    "string": (json.dumps({"inputs": SECRET}), "inputs: "),
    "missing": ("{}", "inputs: "),
    "other key": (json.dumps({"inputs": [], SECRET: 1}), "Extra"),
    "number": ([SECRET, 7], r"inputs\[1\]"),
    "many": ([SECRET] * (limits.REQUEST_TEXTS + 1), "at most 1000"),
    "long": ([SECRET.ljust(limits.TEXT_CHARACTERS + 1)], r"inputs\[0\].*at most 50000"),
}


@pytest.mark.parametrize(("body", "cause"), BAD_BODIES.values(), ids=BAD_BODIES)
def test_a_bad_body_is_named_and_not_quoted(server, body, cause):
    status, error = server.ask(body)
    assert status == 422 and re.search(cause, error["detail"]) and SECRET not in str(error)


def test_a_large_body_is_refused(server):
    fitting = b'{"inputs": []}'.ljust(limits.BODY_BYTES)
    assert server.ask(fitting) == server.ask(iter([fitting])) == answered([])
    assert server.ask(fitting + b" ")[0] == server.ask(iter([fitting, b" "]))[0] == 413
    assert server.ask(b"", JSON | {"Content-Length": str(2**40)})[0] == 413  # before it is sent


@pytest.mark.parametrize("kind", [None, "text/plain", "text/plain; application/json"])
def test_what_a_web_page_may_send_unasked_is_refused(server, kind):
    assert server.ask(["a"], {"Content-Type": kind} if kind else {})[0] == 415


def test_without_a_token_the_host_header_is_loopback(server):
    for host in ("localhost", "LOCALHOST:80", "127.0.0.1:1", "[::1]:8000"):
        assert server.ask(["a"], JSON | {"Host": host}) == answered("a")
    for host in ("site.invalid", "localhost.site.invalid", "127.0.0.1.site.invalid:80", ""):
        assert server.ask(["a"], JSON | {"Host": host})[0] == 403


def test_a_token_is_required_where_it_is_set(guarded):
    for given in ("", "Bearer", f"Bearer {TOKEN}x", f"Basic {TOKEN}", TOKEN, "Bearer é"):
        assert guarded.ask(["a"], JSON | {"Authorization": given})[0] == 401
    assert guarded.ask(b"", JSON | {"Content-Length": "100"})[0] == 401  # before the body
    headers = JSON | {"Authorization": f"bearer {TOKEN}", "Host": "site.invalid"}
    assert guarded.ask(["a"], headers) == answered("a")
    guarded.settle()


def test_a_stalled_body_times_out(guarded):
    headers = JSON | {"Authorization": f"Bearer {TOKEN}", "Content-Length": "100"}
    assert guarded.ask(b"{", headers)[0] == 408


def test_sigterm_finishes_the_requests_and_the_log_has_no_text(tmp_path):
    with Server(tmp_path) as server:
        for text in ("fine", "raise", "panic", "unfit"):
            status, body = server.ask([text + SECRET], path=f"/predict?{SECRET}")
            assert status == (200 if text == "fine" else 500) and SECRET not in str(body)
        server.send(SECRET, JSON | {"Content-Length": "100"}).close()
        idle = server.send(path="/health")
        reply(idle)
        with server.busy() as held:
            waiting = server.send(["waiting"])
            server.settle()
            server.process.send_signal(signal.SIGTERM)
            assert idle.sock.recv(1) == b""  # The shutdown has begun.
        assert (reply(held), reply(waiting)) == (answered(["hold"]), answered(["waiting"]))
        log = processes.finish(server.process)
    assert SECRET not in log and "Traceback" not in log
    assert re.findall(r"failed with (\w+)", log) == ["ValueError", "BaseException", "TypeError"]


def refusal(host, port):
    with pytest.raises(DataError) as caught:
        serve(lambda: pytest.fail("loaded the model"), host, port)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.fixture
def no_network(monkeypatch):
    """No name resolves, and nothing binds, even if a check is broken."""

    def unknown(*args, **kwargs):
        raise socket.gaierror

    monkeypatch.setattr(socket, "getaddrinfo", unknown)
    monkeypatch.setattr(socket, "create_server", lambda *args, **kwargs: pytest.fail("bound"))


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "localhost.site.invalid"])
def test_another_host_needs_a_token(no_network, host):
    assert address.TOKEN_VARIABLE in refusal(host, 0)


@pytest.mark.parametrize("token", ["", " ", "two words", "é"])
def test_an_unusable_token_is_refused(no_network, monkeypatch, token):
    monkeypatch.setenv(address.TOKEN_VARIABLE, token)
    assert "printable ASCII" in refusal("127.0.0.1", 0)


def test_a_bad_host_or_port_is_refused(no_network, monkeypatch):
    monkeypatch.setenv(address.TOKEN_VARIABLE, TOKEN)
    assert "cannot find the host 'site.invalid'" in refusal("site.invalid", 0)
    assert "65535" in refusal("127.0.0.1", 65536)


def test_a_port_in_use_is_refused(server):
    assert "in use" in refusal("127.0.0.1", server.port)


def test_sigterm_while_loading_returns():
    before = signal.getsignal(signal.SIGTERM)
    serve(lambda: signal.raise_signal(signal.SIGTERM), "127.0.0.1", 0)
    assert signal.getsignal(signal.SIGTERM) is before


def test_the_benchmark_compares_answers(server):
    report = serve_throughput.compare(server.port, serve_throughput.short_texts(20), 4, rounds=2)
    assert report["largest_difference"] == 0 and len(report["ratio_by_round"]) == 2
    assert serve_throughput.difference({"a": 0.5, "b": "x"}, {"a": 0.25, "b": "x"}) == 0.25
    assert serve_throughput.difference({"a": 0.5, "b": "x"}, {"a": 0.5, "b": "y"}) > 1
