"""The hub's own client libraries, against a small stand-in for the hub on loopback."""

import hashlib
import io
import json
import os
import re
import threading
import urllib.error
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import datasets
import pytest
from helpers import ROOT, command, data

from cpo.errors import UserError
from cpo.miniature import scenes
from cpo.runtime import hub

COMMIT = "a" * 40
CLAIMED_SIZES = {"owner/huge": int(5.5e11), "owner/large": int(2e10)}  # Of each file.


def parquet(indices):
    made, buffer = [scenes.scene("test", i) for i in indices], io.BytesIO()
    columns = {"image": [row["image"] for row in made], "text": [str(i) for i in indices]}
    datasets.Dataset.from_dict(columns).to_parquet(buffer)
    return buffer.getvalue()


class Hub(BaseHTTPRequestHandler):
    repositories, fetched = {}, []

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        found = re.fullmatch(
            r"/(?:api/)?(?:\w+s/)?(owner/\w+)(?:/(revision|tree|resolve|paths-info)/[^/]+/?(.*))?", path
        )
        if not found or found[1] not in self.repositories:
            return self.reply(b"", 404, {"X-Error-Code": "RepoNotFound"})
        name, verb, inside = found.groups()
        if name == "owner/demo" and "/spaces/" not in path:
            return self.reply(b"", 404, {"X-Error-Code": "RepoNotFound"})
        files = self.repositories[name]
        sizes = {file: CLAIMED_SIZES.get(name, len(content)) for file, content in files.items()}
        entries = [{"type": "file", "path": file, "size": size, "oid": COMMIT} for file, size in sizes.items()]
        entries += [{"type": "directory", "path": d, "oid": COMMIT} for d in {os.path.dirname(f) for f in files} - {""}]
        if verb == "resolve":
            return self.send_file(name, inside, files.get(inside))
        if verb == "paths-info":
            asked = unquote(self.rfile.read(int(self.headers["Content-Length"])).decode())
            answer = [entry for entry in entries if re.search(f"={entry['path']}(&|$)", asked)]
        elif verb == "tree":
            deep = "recursive=true" in self.path.lower()
            answer = [
                e for e in entries if (e["path"].startswith(inside) if deep else os.path.dirname(e["path"]) == inside)
            ]
        else:
            answer = {"id": name, "sha": COMMIT, "siblings": [{"rfilename": f, "size": n} for f, n in sizes.items()]}
        self.reply(json.dumps(answer).encode(), 200, {})

    do_HEAD = do_POST = do_GET

    def send_file(self, name, file, content):
        if content is None:
            return self.reply(b"", 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
        if self.command == "GET":
            self.fetched.append(f"{name}/{file}")
        headers = {"ETag": hashlib.sha256(content).hexdigest(), "X-Repo-Commit": COMMIT}
        part = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        self.reply(content[int(part[1]) : int(part[2]) + 1] if part else content, 206 if part else 200, headers)

    def reply(self, body, status, headers):
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *_):
        pass


CLIENT = """
import datasets, huggingface_hub, json
from helpers import data
from cpo.runtime import hub
from cpo.errors import UserError

datasets.config.USE_PARQUET_EXPORT = False  # That would ask another host.

def prompts(name, **options):
    opened = data(name, **options)
    return [opened.parse(index).prompt for index in range(opened.count)]

def half_only():
    # Online, fill the cache as a pipeline with variant="fp16" does. Offline, use what it left.
    if not huggingface_hub.constants.HF_HUB_OFFLINE:
        return huggingface_hub.snapshot_download("owner/half", allow_patterns=["*.json", "*.fp16.*"])
    return [path.name for path in hub.weight_files(hub.model_folder("owner/half/unet"))]

cases = {
    "half": half_only,
    "space folder": lambda: sorted(path.name for path in hub.model_folder("spaces/owner/demo/a/b").iterdir()),
    "split": lambda: prompts("owner/small", split="validation"),
    "limit": lambda: prompts("owner/long", limit=2),
    "held out": lambda: [prompts("owner/many", limit=9, share=0.25), prompts("owner/many:held-out-0.25", limit=3)],
    "saved": lambda: prompts("owner/saved", limit=2),
    "whole": lambda: prompts("owner/saved"),
    "unknown split": lambda: prompts("owner/small:test"),
    "large": lambda: prompts("owner/large"),
    "huge": lambda: prompts("owner/huge"),
    "no data": lambda: prompts("owner/absent"),
    "no model": lambda: hub.locate("owner/absent"),
    "subfolder": lambda: sorted(path.name for path in hub.model_folder("owner/nets/a/b").iterdir()),
    "space": lambda: hub.locate("spaces/owner/nets/model.pth").read_text(),
}
results = {}
for name, case in cases.items():
    try:
        results[name] = case()
    except UserError as error:
        results[name] = str(error)
print(json.dumps(results))
"""


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    shards = {f"data/train-0000{i}-of-00002.parquet": parquet(range(3 * i, 3 * i + 3)) for i in range(2)}
    shards["data/validation-00000-of-00001.parquet"] = parquet([8, 9])
    saved = tmp_path_factory.mktemp("saved")
    datasets.Dataset.from_dict({"image": [scenes.scene("test", 0)["image"]] * 3, "text": list("abc")}).save_to_disk(
        saved, num_shards=3
    )
    nets = [
        "a/b/config.json",
        "a/b/diffusion_pytorch_model.bin",
        "a/b/optimizer.bin",
        "c/model.safetensors",
        "model.pth",
    ]
    Hub.repositories = {
        "owner/small": shards,
        "owner/huge": shards,
        "owner/nets": {file: file.encode() for file in nets},
    }
    Hub.repositories["owner/demo"] = Hub.repositories["owner/nets"]
    half = ["unet/config.json", "unet/diffusion_pytorch_model.bin", "unet/diffusion_pytorch_model.fp16.bin"]
    Hub.repositories["owner/half"] = {file: file.encode() for file in half}
    Hub.repositories["owner/long"] = shards
    many = {f"data/train-0000{i}-of-00003.parquet": parquet(range(30 * i, 30 * i + 30)) for i in range(3)}
    Hub.repositories["owner/many"] = many
    Hub.repositories["owner/saved"] = {path.name: path.read_bytes() for path in saved.iterdir()}
    Hub.repositories["owner/large"] = Hub.repositories["owner/saved"]
    home = tmp_path_factory.mktemp("home")
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
        environment |= {
            "HF_HOME": str(home),
            "PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'tests'}",
        }
        done = command("-c", CLIENT, env=environment, cwd=saved)
        server.shutdown()
    offline = command("-c", CLIENT, env=environment | {"HF_HUB_OFFLINE": "1"}, cwd=saved)
    assert done.returncode == offline.returncode == 0, done.stderr + offline.stderr
    converted = [path.name for path in home.glob("datasets/owner___*/**/*.arrow")]
    return json.loads(done.stdout) | {"offline": json.loads(offline.stdout), "converted": converted}


def fetched(repository):
    return {
        file.removeprefix(f"owner/{repository}/") for file in Hub.fetched if file.startswith(f"owner/{repository}/")
    }


def test_only_the_split_that_is_asked_for_is_downloaded(answers):
    assert answers["split"] == ["8", "9"] and fetched("small") == {"data/validation-00000-of-00001.parquet"}


def test_a_limit_streams(answers):
    assert answers["limit"] == ["0", "1"] and fetched("long") == {"data/train-00000-of-00002.parquet"}
    assert answers["saved"] == ["a", "b"]


def test_streamed_rows_are_held_out_as_the_whole_would_be(answers):
    Path("whole.parquet").write_bytes(parquet(range(90)))
    held = data("whole.parquet:held-out-0.25").rows.tolist()
    kept = [row for row in range(90) if row not in held]
    assert answers["held out"] == [list(map(str, kept[:9])), list(map(str, held[:3]))]
    assert "data/train-00002-of-00003.parquet" not in fetched("many")


def test_a_huge_download_is_refused(answers):
    assert re.search("1,100 GB.*--limit", answers["huge"])
    assert "needs 120 GB of disk" in answers["large"]  # Arrow files, which `datasets` converts.


def test_parquet_is_not_converted(answers):
    assert answers["whole"] == ["a", "b", "c"] and answers["converted"] == ["saved-train.arrow"]


def test_a_named_split_must_exist(answers):
    assert re.search("no split 'test'.*train, validation", answers["unknown split"])


def test_what_was_downloaded_opens_offline(answers):
    for case in ("split", "limit", "saved", "whole"):
        assert answers["offline"][case] == answers[case]
    assert re.match("HF_HUB_OFFLINE is set.*once with a network", answers["offline"]["huge"])


def test_what_is_missing_gets_one_line_with_the_remedy(answers):
    for case in ("no data", "no model"):
        assert re.fullmatch("Could not get 'owner/absent'.*hf auth login.*", answers[case])


def test_only_a_models_own_files_are_downloaded(answers):
    assert answers["subfolder"] == ["config.json", "diffusion_pytorch_model.bin"] and answers["space"] == "model.pth"
    assert fetched("nets") == {"a/b/config.json", "a/b/diffusion_pytorch_model.bin", "model.pth"}


def test_a_model_in_a_spaces_subfolder(answers):
    assert answers["space folder"] == ["config.json", "diffusion_pytorch_model.bin"]


def test_a_cache_with_only_the_fp16_variant_opens_offline(answers):
    assert answers["offline"]["half"] == ["diffusion_pytorch_model.fp16.bin"]


def test_a_missing_page_is_not_taken_for_a_fault_of_the_disk():
    with pytest.raises(UserError, match="Could not get 'weights' .HTTP Error 404"), hub.downloading("weights"):
        raise urllib.error.HTTPError("http://localhost/weights", 404, "Not Found", {}, None)
    with pytest.raises(IsADirectoryError), hub.downloading("weights"):
        open(".").close()
