import json
import math
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, command

import loss
from cpo import variance, variance_report

T = torch.tensor


def test_hand_worked_values():
    d_theta, d_ref = T([0.0, -0.02, 0.03]), T([0.0, -0.02, 0.03 - math.log(3) / 100])
    assert loss.cpo_weight(d_theta, d_ref, 100).tolist() == pytest.approx([0.5, 0.5, 0.75])
    assert loss.cpo_loss(d_theta, d_ref, 100, 0.01).tolist() == pytest.approx([0.005, 0, 0.03])
    assert loss.cpo_loss(d_theta, d_ref, 100, None).tolist() == pytest.approx([0, -0.01, 0.0225])
    assert loss.dpo_loss(d_theta, d_ref, 100).tolist() == pytest.approx([math.log(2), math.log(2), math.log(4)])
    assert loss.reversed_hinge(d_theta, d_ref, 100, 0.01).tolist() == pytest.approx([0.005, 0.015, 0])
    assert loss.total_loss(T([0.5]), T([2.0]), 0.05).item() == pytest.approx(0.6)
    assert loss.denoising_error(T([[1.0, 2.0], [0, 0]]), T([[0.0, 0.0], [3, 1]])).tolist() == [2.5, 5]
    assert loss.difference(T([1.0]), T([3.0])).item() == -2


@pytest.mark.parametrize("seed", range(5))
def test_gradients_are_those_of_equation_9(seed):
    torch.manual_seed(seed)
    alpha, margin = 10 ** (1 + seed / 2), 0.01
    d_theta, d_ref = (0.02 * torch.randn(64, dtype=torch.float64)).requires_grad_(), 0.02 * torch.randn(64).double()
    equation_9 = loss.dpo_gradient(d_theta, d_ref, alpha)
    torch.testing.assert_close(torch.autograd.grad(loss.dpo_loss(d_theta, d_ref, alpha).sum(), d_theta)[0], equation_9)
    (gradient,) = torch.autograd.grad(loss.cpo_loss(d_theta, d_ref, alpha, margin).sum(), d_theta)
    active = d_theta + margin > 0
    assert active.any() and not active.all()
    torch.testing.assert_close(gradient, equation_9 / alpha * active)


def test_extreme_differences_stay_finite():
    assert loss.dpo_loss(T([1.0, -1.0]), T([0.0, 0.0]), 2500).tolist() == [2500, 0]


def test_controlnet_plus_plus():
    logits = T([[[[math.log(3), 0, 9]], [[0, 0, -9]]]])  # Two classes on three pixels, the last unlabelled.
    assert loss.consistency_loss(logits, T([[[0, 1, -1]]])).item() == pytest.approx(math.log(4 / 3 * 2) / 2)
    assert loss.consistency_loss(logits, T([[[-1, -1, -1]]])).item() == 0
    assert loss.consistency_loss(T([[0.5, 0.0]]), T([[1.0, 0.0]])).item() == 0.125
    assert loss.controlnet_plus_plus_loss(T([1.0]), T([0.2]), 10).item() == pytest.approx(3)
    assert loss.one_step_estimate(T(0.6 * 2 + 0.8 * -1), T(-1.0), T(0.6), T(0.8)).item() == pytest.approx(2)


@pytest.mark.parametrize(
    ("strength", "correlation", "expected"), [(0, 0.5, 1), (2, 0, 5), (1, 0.5, 3), (0.75, -0.75, 0.4375)]
)
def test_linear_gaussian(strength, correlation, expected):
    result = loss.linear_gaussian(strength, correlation)
    assert result["closed_form"] == pytest.approx(expected, rel=1e-5)
    assert result["monte_carlo"] == pytest.approx(expected, rel=0.02)


def test_importing_needs_only_torch():
    code = "import sys, loss; print([m for m in ('cpo', 'diffusers', 'transformers', 'tyro') if m in sys.modules])"
    assert command("-c", code, cwd=ROOT).stdout.strip() == "[]"


def test_statistics_recover_known_values():
    rng, examples, draws = np.random.default_rng(0), 800, 4
    d = -1 + 2 * rng.normal(size=(1, examples, draws)) + rng.normal(size=(2, examples, draws))
    # Mean gradient of squared norm 4; variance 16 from the example and 16 from the draw.
    each = 0.5 + rng.normal(size=(1, examples, 16)) + rng.normal(size=(draws, examples, 16))
    grouped = each.reshape(draws, -1, variance.GROUP, 16).mean(2)
    means = grouped.mean(0)
    products = (means @ means.T)[~np.eye(len(means), dtype=bool)]
    squares = np.square(grouped).sum(2).mean(0)
    found = loss.variance_of_d(d) | loss.variance_of_gradient(products, squares, variance.GROUP)
    expected = {"variance": 5, "variance_fixed": 1, "snr": 1 / 5, "gradient_variance": 32, "gradient_snr": 1 / 8}
    assert {key: found[key] for key in expected} == pytest.approx(expected, rel=0.1)


def test_an_interval_around_zero_is_unresolved():
    assert variance_report.higher({"difference": {"snr_ci": [-1, 2]}}, "snr") == "unresolved"
    assert variance_report.higher({"difference": {"snr_ci": [-2, -1]}}, "snr") == "CPO"
    assert variance_report.cell({"snr": 1, "snr_ci": [-1, 2]}, "snr") == "1 (-1 to 2) unresolved"


@pytest.mark.slow
def test_the_experiment():
    done = command(
        ROOT / "loss.py",
        "--limit",
        32,
        "--draws",
        4,
        "--sweep-examples",
        16,
        "--out",
        "out",
        env=os.environ | {"PYTHONIOENCODING": "cp1252"},
        encoding="cp1252",
    )
    assert done.returncode == 0, done.stderr
    found = json.loads(Path("out/variance.json").read_text())
    assert found["cpo"]["mean"] < 0 < found["cpo"]["variance_fixed"] < found["cpo"]["variance"]
    assert found["cpo"]["snr"] > found["dpo"]["snr"]
    assert found["sweep"]["variance"][-1] > found["sweep"]["variance"][0] > 0
    assert found["sweep"]["cpo_variance"][-1] < found["sweep"]["variance"][-1]
    low, high = found["ratio"]["snr_ci"]
    assert 1 < low < found["cpo"]["snr"] / found["dpo"]["snr"] < (high or math.inf)
    assert Path("out/variance.png").exists() and "signal-to-noise" in done.stdout


def test_the_anchor_sees_only_each_channels_mean():
    reference = torch.zeros(2, 2, 2, 2)
    prediction = reference.clone()
    prediction[0, 0] = torch.tensor([[1.0, -1.0], [3.0, -3.0]])  # A change of detail.
    prediction[1, 0], prediction[1, 1] = 1.0, -3.0  # A change of colour.
    assert loss.anchor(prediction, reference).tolist() == [0.0, 5.0]


def test_the_guided_target_lies_beyond_the_reference():
    base, reference = torch.full((1, 4), 1.0), torch.full((1, 4), 3.0)
    assert [loss.guided_loss(torch.full((1, 4), x), reference, base, 2.0).item() for x in (7.0, 3.0)] == [0.0, 16.0]


def test_the_guided_rewards_weight_has_no_unit():
    for unit in (1.0, 1000.0):
        consistency = torch.tensor([0.5 * unit], requires_grad=True)
        total = loss.guided_reward_loss(torch.tensor([3.0]), consistency, 2.0)
        assert total.item() == pytest.approx(3 + 2 * math.log(0.5 * unit), abs=1e-4)
        assert (consistency * torch.autograd.grad(total, consistency)[0]).item() == pytest.approx(2, abs=1e-4)
    assert loss.guided_reward_loss(torch.zeros(1), torch.zeros(1), 2.0).isfinite()


def test_the_automatic_scale():
    assert loss.automatic_scale(torch.tensor([-0.1, 0.7])) == pytest.approx((2.0, 1.5))
    assert loss.automatic_anchor(torch.tensor([-0.1, 0.7])) == pytest.approx(40)
