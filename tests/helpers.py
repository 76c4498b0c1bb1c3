import importlib
import json
import multiprocessing
import os
import re
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file

from cpo import presets
from cpo.data.dataset import Data
from cpo.miniature import scenes
from cpo.settings import Common

ROOT = Path(__file__).parents[1]
CPU = torch.device("cpu")


def stage_named(name):
    module = importlib.import_module(name)
    return module.stage() if name == "loss" else module.STAGE


def settings(stage, flags):
    return stage_named(stage).read_flags(shlex.split(flags))


def common(task, backbone="sd15", **changes):
    return Common(**presets.shared(presets.Choice(task, backbone)) | {"data": "", "out": ""} | changes)


def run(stage, flags, out="out"):
    """Run a stage in this process."""
    stage_named(stage).main(settings(stage, f"{flags} --out {out} --device cpu"))
    return Path(out)


def code_blocks(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def follow(line):
    """Run a command that a stage printed or the docs give, in this process."""
    stage, flags = re.fullmatch(r"(?:Next: )?python .*?(\w+)\.py'? (.*)", line.strip()).groups()
    return stage_named(stage).main(settings(stage, f"{flags} --device cpu"))


def photographs(folder, indices, captions=True):
    """A user's folder, of drawn scenes."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    for index in indices:
        scene = scenes.scene("tuning", index)
        scene["image"].save(Path(folder, f"{index:03}.png"))
        if captions:
            Path(folder, f"{index:03}.txt").write_text(scene["prompt"])
    return folder


def command(*words, **options):
    """Run Python in a process of its own."""
    return subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True, timeout=600, **options)


def install(source):
    """Into ./site, with this environment's libraries. Returns the environment that finds it."""
    done = command(
        "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "--target", "site", source
    )
    assert done.returncode == 0, done.stderr
    assert {path.name.split("-")[0] for path in Path("site").iterdir()} == {"bin", "cpo", "controlnet_cpo"}
    return os.environ | {"PYTHONPATH": str(Path("site").resolve())}


def child(stage, flags, folder, environment, prepare):
    os.chdir(folder)
    os.environ.update(environment)
    torch.set_num_threads(1)
    if prepare:
        prepare()
    stage_named(stage).command(shlex.split(f"{flags} --device cpu"))


def from_torchrun(rank, processes, port):
    """The variables that torchrun sets on one machine, less those of its agent's own store and restarts."""
    ranks = dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), rank)
    sizes = dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), processes)
    machine = {"GROUP_RANK": 0, "GROUP_WORLD_SIZE": 1, "ROLE_NAME": "default", "TORCHELASTIC_RUN_ID": "none"}
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "OMP_NUM_THREADS": 1}
    return {name: str(value) for name, value in (ranks | sizes | machine | address).items()}


def spawn(stage, flags, processes=1, prepare=None):
    """Start a stage as torchrun would, but forked from a server that has done the slow imports."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["preload"])
    os.environ["PYTHONPATH"] = os.pathsep.join([str(ROOT), str(ROOT / "tests")])
    port = free_port()
    arguments = [
        (stage, flags, os.getcwd(), from_torchrun(rank, processes, port), prepare) for rank in range(processes)
    ]
    children = [context.Process(target=child, args=one, daemon=True) for one in arguments]
    for process in children:
        process.start()
    return children


def wait(children):
    for process in children:
        process.join(300)
    return [process.exitcode for process in children]


def finish(stage, flags, out, processes=1):
    assert wait(spawn(stage, f"{flags} --out {out}", processes)) == [0] * processes
    return Path(out)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def data(source, task="canny", split="train", share=0.0, **changes):
    s = common(task, data=str(source), **{"resolution": 64} | changes)
    return Data(s, presets.task(s, CPU), split, share)


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def results(folder):
    return json.loads(Path(folder, "results.json").read_text())


def weights(folder):
    return load_file(Path(folder, "controlnet/diffusion_pytorch_model.safetensors"))


def same_weights(a, b):
    a, b = weights(a), weights(b)
    return a.keys() == b.keys() and all(torch.equal(a[key], b[key]) for key in a)


def rows(folder):
    import pyarrow.parquet as pq

    return [row for path in sorted(Path(folder).glob("*.parquet")) for row in pq.read_table(path).to_pylist()]
