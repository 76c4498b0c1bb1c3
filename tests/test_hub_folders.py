"""Hub datasets that are folders of images, against the stand-in for the hub on loopback."""

import io
import json
import os
import threading
import zipfile
from http.server import ThreadingHTTPServer

import pytest
from helpers import ROOT, command
from test_hub import Hub
from test_sharing import PICTURE, saved

CLIENT = """
import datasets, json
from helpers import data
from cpo import images

datasets.config.USE_PARQUET_EXPORT = False  # That would ask another host.
found = {}
for name in ("loose", "zipped", "listed", "listed_zip"):
    opened = data(f"owner/{name}", limit=2)
    found[name] = [images.file_bytes(opened.parse(index).file).hex() for index in range(opened.count)]
print(json.dumps(found))
"""


class Folders(Hub):
    repositories, fetched = {}, []


def zipped(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return {"all.zip": buffer.getvalue()}


@pytest.mark.slow
def test_the_first_rows_are_kept_with_their_own_bytes(tmp_path):
    pictures = {f"{number}.jpg": saved("JPEG", PICTURE.rotate(30 * number), quality=95) for number in range(3)}
    listed = pictures | {"metadata.csv": b"file_name,text\n0.jpg,a\n1.jpg,b\n2.jpg,c\n"}
    kinds = {"loose": pictures, "zipped": zipped(pictures), "listed": listed, "listed_zip": zipped(listed)}
    Folders.repositories = {f"owner/{name}": files for name, files in kinds.items()}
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
        first_two = [pictures["0.jpg"].hex(), pictures["1.jpg"].hex()]
        assert [name for name, found in json.loads(done.stdout).items() if found == first_two] == list(kinds)
    assert not {"owner/loose/2.jpg", "owner/listed/2.jpg"} & set(Folders.fetched)
