"""Runs the application until a signal ends it."""

import contextlib
import signal
import sys
import threading
from collections.abc import Callable, Iterator

import uvicorn

from bayesian_transformer._workflow.serving import address, limits
from bayesian_transformer._workflow.serving.app import Model, make_app


def serve(load: Callable[[], Model], host: str, port: int) -> None:
    """Returns after SIGTERM or Ctrl+C, once it has answered the requests that it had begun.

    It takes the port (any free one for 0) before it calls `load`, so that a mistake shows at once.
    """
    token = address.read_token(host)
    with address.listen(host, port) as listener, _until_stopped():
        config = uvicorn.Config(
            make_app(load(), token),
            lifespan="on",
            ws="none",
            proxy_headers=False,
            server_header=False,
            log_level="warning",
            access_log=False,  # A client may put a text in the URL.
            timeout_graceful_shutdown=limits.SHUTDOWN_SECONDS,
        )
        url = address.url(listener)
        print(f"Serving on {url} (docs at {url}/docs)", file=sys.stderr, flush=True)
        uvicorn.Server(config).run([listener])


@contextlib.contextmanager
def _until_stopped() -> Iterator[None]:
    """uvicorn raises the signal again after its shutdown, and SIGTERM would then end with 143."""
    with contextlib.ExitStack() as stack, contextlib.suppress(KeyboardInterrupt):
        if threading.current_thread() is threading.main_thread():
            before = signal.signal(signal.SIGTERM, signal.default_int_handler)
            stack.callback(signal.signal, signal.SIGTERM, before)
        yield
