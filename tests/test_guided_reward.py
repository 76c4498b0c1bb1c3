"""Our objective that rewards the model's own samples, and the soft edges that it needs for Canny."""

import numpy as np
import pytest
import torch
from helpers import CPU, common, data, settings

import cpo
from cpo import batches, images, presets
from cpo.data.dataset import Data
from cpo.models import Model
from cpo.stages import loss, train
from cpo.tasks.canny import soft_edges

DETECTORS = ["kornia:0.1,0.2", "opencv:100,200"]


def soft_against_hard(detector, pictures):
    """The F1 between the rounded soft edges and the library's own."""
    task = presets.task(common("canny", detector=detector), CPU)
    hard = task.detect(pictures, detector)
    soft, wanted = task.sample_reward(None, images.to_tensor(pictures, CPU), None, hard)
    return (2 * (wanted * (soft > 0.5)).sum() / (wanted.sum() + (soft > 0.5).sum())).item()


@pytest.mark.parametrize("detector", DETECTORS)
def test_soft_edges_are_the_detectors_on_photographs(real, detector):
    pictures = [example.image for example in data(real / "flowers:test").examples(range(16))]
    assert soft_against_hard(detector, pictures) > 0.9


@pytest.mark.parametrize("detector", DETECTORS)
def test_a_faint_edge_is_pulled_towards_more_contrast(detector):
    model = presets.task(common("canny"), CPU).model(detector)
    step = torch.tensor([0.0] * 8 + [0.5] + [1.0] * 7).expand(1, 3, 16, 16)  # An edge along column 8.
    assert np.array_equal(soft_edges(model, step)[0, 0, 8].round(), np.arange(16) == 8)

    contrast = torch.tensor(0.05 if "kornia" in detector else 0.12, requires_grad=True)
    sure = soft_edges(model, contrast * step)[0, 0, 8, 8]
    assert sure < 0.5 and torch.autograd.grad(sure, contrast)[0] > 1

    flat = torch.zeros(1, 3, 16, 16, requires_grad=True)
    assert torch.autograd.grad(soft_edges(model, flat).sum(), flat)[0].isfinite().all()


def test_only_a_small_t_takes_the_models_own_sample_and_its_reward():
    s = settings("train", "--task canny --tiny --objective guided-reward --sampler-steps 2")
    source, backbone = Data(s, presets.task(s, CPU), "train"), presets.backbone(s, CPU)
    model = Model(backbone, backbone.load_controlnet(s.controlnet, trainable=True))
    models = train.Models(backbone, model, model, source.task)
    batch = next(batches.stream(source, backbone, [batches.MicroBatch(1, range(2), 2)]))
    batch.draw.t[:] = batch.step_t = torch.tensor([150, 700])
    terms = train.guided_reward(models, batch, s)
    assert terms["loss"][1].item() == pytest.approx(train.guided(models, batch, s)["loss"][1].item(), rel=1e-4)

    c = batch.condition[:1]
    sample = backbone.denoise(
        model.net, batch.fresh_draw.epsilon[:1], backbone.hint(model.net, c), batch.prompts[:1], 2
    )
    x_t = backbone.noisy(sample.detach(), batch.draw.epsilon[:1], batch.draw.t[:1], backbone.text(batch.prompts[:1]))
    (prediction,) = model((x_t, c))
    signal = backbone.alpha_bar[150].sqrt()
    estimate = backbone.decode((x_t.x_t - (1 - signal**2).sqrt() * prediction) / signal).clamp(0, 1)
    consistency = (soft_edges(source.task.model(s.detector), estimate) - c[:, :1]).square().mean()
    guided = loss.guided_loss(prediction, prediction, model.without_control(x_t, c), s.guidance_weight)
    assert terms["loss"][0].item() == pytest.approx((guided + s.reward_weight * consistency.log()).item(), rel=1e-3)
    assert terms["reward_loss"].mean().item() == pytest.approx(consistency.item(), rel=1e-3)


@pytest.mark.slow
def test_it_raises_control_on_photographs_with_every_default(real):
    flags = {"task": "canny", "tiny": True, "base_model": "miniature:photos", "fid_model": "none"}
    training = {"data": real / "flowers/train.parquet", "limit": 128, "val_data": "none"}
    trained = cpo.train(**flags, **training, objective="guided-reward", steps=40, out="out")
    scoring = {"data": real / "flowers/test.parquet", "limit": 32, "out": "scores"}
    _, row = cpo.evaluate(**flags, **scoring, controlnet=["start", trained.controlnet])["rows"]
    assert row["difference"] > 14 and row["colour_shift"] < 8
