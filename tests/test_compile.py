"""torch.compile, for real. It needs a C++ compiler on the CPU."""

import numpy as np
import pytest
import torch

import cpo
from cpo.training import planning


def check_compiled_against_eager(monkeypatch, base, tolerance, **flags):
    """Training, also with recomputed activations as on a small GPU, and sampling."""
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    torch._dynamo.reset()
    graphs = torch._dynamo.utils.counters["stats"]
    flags |= {"tiny": True, "task": "canny", "base_model": base, "controlnet": base / "control", "sampler_steps": 2}
    triplets = cpo.curate(**flags, data="scenes-4:train", out="triplets").folder

    def train(out, compile):
        schedule = {"steps": 2, "batch_size": 2, "micro_batch_size": 2, "beta": 100.0, "margin": 1.0, "lr": 1e-5}
        log = cpo.train(
            **flags, **schedule, recipe="paper", data=triplets, val_data="none", compile=compile, out=out
        ).log
        assert not all(row["skipped"] for row in log)
        return [row[key] for row in log if not row["skipped"] for key in ("loss", "grad_norm")]

    def recomputing(s, data, models, state):
        models.backbone.save_memory(models.policy.net)
        return choose(s, data, models, state)

    choose = planning.micro_batch_size

    eager, before = train("eager", "off"), graphs["unique_graphs"]
    assert train("compiled", "on") == pytest.approx(eager, rel=tolerance)
    assert graphs["unique_graphs"] > before
    monkeypatch.setattr(planning, "micro_batch_size", recomputing)
    assert train("recomputed", "on") == pytest.approx(eager, rel=tolerance)

    loaded = cpo.load(**flags, compile="on")
    shown = loaded.examples(2)
    expected = np.stack(loaded.generate(shown)).astype(int)
    before = graphs["unique_graphs"]
    loaded.backbone.compile_for_sampling([loaded.model.net], 2, batch_size=2)
    assert np.abs(loaded.generate(shown) - expected).mean() < 100 * tolerance
    assert graphs["unique_graphs"] > before

    before = graphs["unique_graphs"]
    loaded.generate(shown[:1])
    assert graphs["unique_graphs"] == before  # A short batch is padded.


@pytest.mark.slow
def test_compiled_blocks_give_the_same_results(model, monkeypatch):
    check_compiled_against_eager(monkeypatch, model("one_level"), 1e-3, device="cpu", resolution=16)
