"""What a first run on several GPUs meets, as far as the CPU can show it."""

import os
import signal
import time
import tracemalloc
from pathlib import Path

import pytest
import torch
from helpers import command, finish, lines, run, same_weights, spawn, wait
from test_backbones import load

import cpo
import train
from cpo.errors import UserError
from cpo.runtime import distributed, support
from cpo.training import checkpoints
from cpo.training.validation import Validation

QUICK = "--tiny --batch-size 2 --val-data none"


def import_yolo_on_the_first_rank():
    from cpo.tasks.pose import import_yolo

    original = train.train_step

    def step(*arguments):
        if os.environ["RANK"] == "0":
            import_yolo()
            assert os.environ["LOCAL_RANK"] == "0"
        return original(*arguments)

    train.train_step = step
    distributed.WAITING = distributed.timedelta(seconds=60)


def test_one_rank_can_load_yolo_alone():
    """As `evaluate.py --task pose --export` does, and any rank whose rows alone need the detector."""
    assert wait(spawn("train", f"{QUICK} --steps 1 --out out", 2, import_yolo_on_the_first_rank)) == [0, 0]


def hold_the_first_save_until_step_5():
    write = checkpoints.Writer.write

    def held(writer, step, *rest):
        deadline = time.monotonic() + 60
        while step == 3 and '"step": 5' not in Path("out/log.jsonl").read_text():
            assert time.monotonic() < deadline, "training waits for the save"
            time.sleep(0.01)
        write(writer, step, *rest)

    checkpoints.Writer.write = held


def test_ranks_train_on_while_a_checkpoint_is_written():
    flags = f"{QUICK} --save-every 3 --ema"
    assert wait(spawn("train", f"{flags} --steps 6 --out out", 2, hold_the_first_save_until_step_5)) == [0, 0]
    stopped = finish("train", f"{flags} --steps 3", "stopped", 2)
    assert same_weights("out/checkpoint-3", stopped / "checkpoint-3")
    late, expected = (torch.load(Path(out, "checkpoint-3/state.pt")) for out in ("out", stopped))
    torch.testing.assert_close((late["adamw"]["state"], late["live"]), (expected["adamw"]["state"], expected["live"]))


def test_saving_makes_no_copy_of_the_files_in_memory(monkeypatch):
    peaks, write = [], checkpoints.Writer.write

    def traced(*arguments):
        tracemalloc.start()
        write(*arguments)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()

    monkeypatch.setattr(checkpoints.Writer, "write", traced)
    folder = run("train", f"{QUICK} --steps 2 --save-every 1") / "checkpoint-2/controlnet"
    weights = (folder / "diffusion_pytorch_model.safetensors").stat()
    assert peaks[-1] < weights.st_size / 2
    assert weights.st_mode == (folder / "config.json").stat().st_mode


def interrupt_validation():
    original = Validation.score

    def score(*arguments):
        os.kill(os.getpid(), signal.SIGINT)
        return original(*arguments)

    Validation.score = score


def interrupt_compiling():
    support.compiler_fault = lambda device: ""

    def compile_block(block, **_):
        block.register_forward_hook(lambda *_: os.kill(os.getpid(), signal.SIGINT))

    torch.nn.Module.compile = compile_block


@pytest.mark.parametrize(("flags", "prepare"), [("", interrupt_validation), ("--compile on", interrupt_compiling)])
def test_the_wait_before_step_1_can_be_interrupted(flags, prepare):
    flags += " --tiny --batch-size 2 --steps 2 --val-limit 2 --sampler-steps 1 --out out"
    assert wait(spawn("train", flags, prepare=prepare)) == [128 + signal.SIGINT]
    assert not Path("out/log.jsonl").exists() or not lines("out/log.jsonl")


@pytest.mark.parametrize(("fault", "said"), [("", "takes some minutes"), ("No Triton", "No Triton, so the models run")])
def test_compile_auto_says_what_it_does(model, monkeypatch, capsys, fault, said):
    backbone, compiled = load("sd15", model("sd")), []
    backbone.device = torch.device("cuda")
    monkeypatch.setattr(backbone, "place", lambda model: model)
    monkeypatch.setattr(support, "compiler_fault", lambda device: fault)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    monkeypatch.setattr(torch.nn.Module, "compile", lambda block, **_: compiled.append(block))
    assert backbone.compile_for_training([], 10**6) == bool(compiled) == (not fault)
    assert said in capsys.readouterr().out


@pytest.mark.slow
def test_compile_on_without_a_compiler_is_refused_before_any_work():
    without = os.environ | {"CXX": "/no/compiler", "TORCHINDUCTOR_CACHE_DIR": str(Path("cache").resolve())}
    done = command(train.__file__, "--tiny", "--device=cpu", "--compile=on", "--out=out", env=without)
    assert done.returncode == 1 and not done.stdout and not Path("out").exists()
    (message,) = [line for line in done.stderr.splitlines() if line.startswith("Error:")]
    assert "C++ compiler" in message.partition("Install")[0] and "--compile off" in message


@pytest.mark.parametrize("flags", [{"precision": "bfloat16"}, {"backbone": "flux", "task": "lineart"}])
def test_bfloat16_is_refused_on_a_gpu_without_it(monkeypatch, flags):
    monkeypatch.setattr(distributed, "find_device", lambda s: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: including_emulation)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Tesla T4")
    with pytest.raises(UserError, match="Tesla T4, has no bfloat16. Give --precision float16"):
        cpo.load(**{"task": "canny", "base_model": "no/such-model"} | flags)
