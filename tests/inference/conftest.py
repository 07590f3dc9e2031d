import contextlib
import threading

import numpy as np
import pytest

import vlp_jax
from tests.made_up_clip import write_siglip
from tests.published import jpeg


@pytest.fixture(scope="session")
def siglip(tmp_path_factory):
    return vlp_jax.load(write_siglip(tmp_path_factory.mktemp("siglip")))


@pytest.fixture(scope="session")
def serving():
    """Serves an index on a free port of loopback, and yields its address."""
    from vlp_jax.inference.server.access import Access  # The other tests here run without the serve extra.
    from vlp_jax.inference.server.running import listen, make_server
    from vlp_jax.inference.server.service import SearchService

    @contextlib.contextmanager
    def serve(index, access=None):
        with listen("127.0.0.1", 0) as listener:
            server = make_server(SearchService(index), access or Access("127.0.0.1"))
            address = f"http://127.0.0.1:{listener.getsockname()[1]}"
            thread = threading.Thread(target=server.run, args=[[listener]])
            thread.start()
            try:
                yield address
            finally:
                server.should_exit = True
                thread.join()

    return serve


@pytest.fixture(scope="session")
def collection(siglip, write_video, tmp_path_factory):
    """A folder with `photos`, among which are a video and a name that looks like HTML, and their `index`."""
    folder = tmp_path_factory.mktemp("collection")
    (folder / "photos").mkdir()
    for name, seed in {**{f"{n}.jpg": n for n in range(95)}, "<img src=x onerror=alert(1)>.jpg": 95}.items():
        (folder / "photos" / name).write_bytes(jpeg(seed))
    frames = np.random.default_rng(0).integers(256, size=(3, 32, 48, 3), dtype="u1").repeat(16, 0)
    write_video(folder / "photos" / "farm.mp4", frames, rate=2)
    siglip.index(folder / "photos", folder / "index")
    return folder
