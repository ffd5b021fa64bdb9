import functools
import http.server
import threading

import pytest
import torch
from hypothesis import settings

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)  # the tests themselves run in parallel


@pytest.fixture(scope="session", autouse=True)
def private_folders(tmp_path_factory):
    """No test sees the user's data or cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CARDCP_DATA", str(tmp_path_factory.mktemp("data")))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("no_proxy", "127.0.0.1")
        patch.delenv("FORCE_COLOR", raising=False)
        yield


@pytest.fixture
def server(tmp_path):
    """A loopback web server: the folder that it serves, and its address."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *args):
            pass

        def copyfile(self, source, output):
            output.write(source.read(20 if self.path.endswith("?cut") else -1))

    folder = tmp_path / "served"
    folder.mkdir()
    handler = functools.partial(Handler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        yield folder, f"http://127.0.0.1:{httpd.server_port}"
        httpd.shutdown()
