"""Intervals cover the truth about 95% of the time, and are not much wider than that needs."""

import numpy as np
import pytest
from helpers import data, settings

import evaluate
from cpo import report
from cpo.evaluation.methods import Method, Setting
from cpo.metrics import bootstrap
from cpo.metrics.scoring import Scores


def summary(task, real, *methods):
    def scores(statistics):
        return Scores({index: [one] for index, one in enumerate(statistics)})

    grey = {0: [np.array([50.0, 0, 0])]}
    named = [Method(str(i), str(i), Setting(7.5), None, scores(one), grey) for i, one in enumerate(methods)]
    return evaluate.summarise(data("scenes:test", task).task, named, scores(real), settings("evaluate", ""))["rows"]


def label_counts(rng, images, classes):
    """Intersections and unions of images with eight regions each, whose classes have a long tail, as ADE20K's do."""
    frequency = np.arange(1, classes + 1) ** -1.2
    frequency /= frequency.sum()
    wanted, confused = rng.choice(classes, (2, images, 8), p=frequency)
    area = rng.lognormal(0, 1, (images, 8))
    right = area * rng.beta(3 * (0.85 - 0.3 * wanted / classes), 0.8)
    counts, rows = np.zeros((images, 2, classes)), np.arange(images)[:, None]
    np.add.at(counts[:, 0], (rows, wanted), right)
    np.add.at(counts[:, 1], (rows, wanted), area)
    np.add.at(counts[:, 1], (rows, confused), area - right)
    return [[one] for one in 1000 * counts]


@pytest.mark.parametrize("classes", [12, 40, 150])
@pytest.mark.parametrize("prompts", [64, 200])
def test_miou(prompts, classes):
    """With 150 classes, so few prompts score far lower than many do. The interval is then for their own count."""
    task, rng = data("scenes:test", "ade20k").task, np.random.default_rng(0)
    count, repeats = (50_000, 1) if classes < 150 else (prompts, 500)
    once = np.ones((1, count))
    truth = np.mean([task.score(label_counts(rng, count, classes), once)["score"] for _ in range(repeats)])
    weights, covered, widths, estimates = bootstrap.weights(prompts, 0), [], [], []
    for _ in range(200):
        values = task.score(label_counts(rng, prompts, classes), weights)["score"]
        low, high = bootstrap.interval(values, prompts)
        estimates.append(values[0])
        widths.append(high - low)
        covered.append(low <= truth <= high)
    assert 0.9 <= np.mean(covered) <= (0.99 if classes < 150 else 1)
    needed = np.ptp(np.percentile(estimates, [2.5, 97.5]))  # The estimates' own spread over fresh data.
    assert np.mean(widths) < (1.2 if classes == 12 else 1.8) * needed  # Rare classes cost width.


@pytest.mark.parametrize("prompts", [8, 64])
def test_a_mean(prompts):
    rng, weights = np.random.default_rng(0), bootstrap.weights(prompts, 0)
    intervals = np.array(
        [bootstrap.interval(weights @ rng.normal(size=prompts) / weights.sum(1), prompts) for _ in range(500)]
    )
    assert np.mean((intervals[:, 0] < 0) & (intervals[:, 1] > 0)) == pytest.approx(0.95, abs=0.03)


def test_intervals_are_paired():
    errors = np.random.default_rng(0).uniform(1, 50, 400)
    first, second = summary("depth", 0 * errors, errors, 0.9 * errors)
    assert np.ptp(first["score_ci"]) == pytest.approx(2 * 1.96 * errors.std() / 20, rel=0.1)
    assert np.ptp(second["difference_ci"]) == pytest.approx(0.1 * np.ptp(first["score_ci"]))
    assert second["error_reduction_ci"] == pytest.approx([10, 10])
    assert report.number(first, "error_reduction") == "0.0 (0.0 to 0.0)"


def test_a_first_model_near_the_oracle_has_a_difference_but_no_error_reduction():
    rng = np.random.default_rng(0)
    oracle = rng.normal(20, 1, 50)
    near = oracle + rng.permutation(np.linspace(-1, 1.1, 50))
    _, second = summary("depth", oracle, near, near - 0.5)
    assert second["error_reduction"] is second["error_reduction_ci"] is None
    assert second["difference_ci"] == pytest.approx([-0.5, -0.5])


def test_an_interval_stops_at_the_perfect_score():
    (row,) = summary("canny", [(2, 2)] * 5, [(2, 2)] * 4 + [(0, 2)])
    assert row["score"] == 80 and row["score_ci"][1] == 100


def test_a_ratio_whose_divisor_may_be_zero_has_no_upper_end():
    rng = np.random.default_rng(0)
    above, below = np.full(1201, 4.0), np.array([1, *rng.normal(1, 1, 1000), *np.ones(200)])
    found = bootstrap.ratio("x", above, below, 1000)
    assert found["x"] == 4 and found["x_ci"] == [pytest.approx(4 / 2.96, rel=0.06), None]
