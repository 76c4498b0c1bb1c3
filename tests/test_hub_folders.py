"""Hub datasets that are folders of images, against the stand-in for the hub on loopback."""

import io
import json
import os
import threading
import zipfile
from http.server import ThreadingHTTPServer

import pytest
from helpers import ROOT, command
from PIL import Image
from test_hub import Hub

from cpo import images

CLIENT = """
import datasets, json
from helpers import data

datasets.config.USE_PARQUET_EXPORT = False  # That would ask another host.
opened = [data(name, limit=2) for name in ("owner/loose", "owner/zipped")]
print(json.dumps([[int(one.parse(index).image.max()) for index in range(one.count)] for one in opened]))
"""


class Folders(Hub):
    repositories, fetched = {}, []


@pytest.mark.slow
def test_the_first_rows_are_kept_with_their_pictures(tmp_path):
    pictures = {f"{level}.png": images.png(Image.new("L", (64, 64), level)) for level in (10, 20, 30)}
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in pictures.items():
            archive.writestr(name, content)
    Folders.repositories = {"owner/loose": pictures, "owner/zipped": {"all.zip": buffer.getvalue()}}
    with ThreadingHTTPServer(("127.0.0.1", 0), Folders) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
        environment |= {"HF_HOME": str(tmp_path), "PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'tests'}"}
        online = command("-c", CLIENT, env=environment)
        server.shutdown()
    offline = command("-c", CLIENT, env=environment | {"HF_HUB_OFFLINE": "1"})
    for done in (online, offline):
        assert done.returncode == 0, done.stderr
        assert json.loads(done.stdout) == [[10, 20], [10, 20]]
