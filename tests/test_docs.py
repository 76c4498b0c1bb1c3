"""The docs' tables and headline figures are the stored results, and the README's loss is loss.py's."""

import re
import sys

import pytest
import torch
from helpers import ROOT, code_blocks

from cpo import study_results
from cpo.report import number
from cpo.stages import loss

sys.path.append(str(ROOT / "benchmarks"))
import tables


@pytest.mark.parametrize("page", tables.PAGES, ids=lambda path: path.name)
def test_every_table_is_up_to_date(page):
    text = page.read_text("utf-8")
    assert tables.refreshed(text) == text, "Run python benchmarks/tables.py"


def test_every_stored_table_stands_once_and_no_measured_table_is_typed():
    pages = {page.name: page.read_text("utf-8") for page in tables.PAGES}
    assert sorted(name for text in pages.values() for _, name in tables.MARKED.findall(text)) == sorted(tables.TABLES)
    for name in ("README.md", "results.md", "performance.md"):
        typed = tables.MARKED.sub("", pages[name])
        assert not re.search(r"\| +[-+]?\d[\d.,]*%? +\|", typed), name


def test_the_headline_figures():
    flowers, speed = study_results.load("flowers"), tables.stored("cpu/speed")
    methods, ratios = (
        flowers["methods"],
        {case: study_results.load(case)["variance"]["ratio"] for case in study_results.CASES},
    )
    best, drawn = methods["guided_reward"], [ratios[case]["gradient_snr"] for case in ("pose", "ade20k", "canny")]
    share = methods["guided"]["seconds"] / flowers["published"]["seconds"]
    expected = {
        "README.md": [
            f"from {flowers['start']['score']:.1f} to {best['score']:.1f}",
            f"the untrained model reaches {methods['start']['score']:.1f}",
            f"{ratios['flowers']['gradient_snr']:.0f} times DPO's",
            f"{min(drawn):.0f} to {max(drawn):.0f} times on drawings",
            f"trains {speed['train_ratio']:.1f} times and samples {speed['sample_ratio']:.1f} times",
            f"in {share:.0%} of the published recipe's time",
        ],
        "docs/results.md": [f"by {number(best, 'over_free', 1)} points", f"FID is {best['fid_ratio'] - 1:.1%} above"],
        "docs/clusters.md": [f"needs {tables.stored('counts')['smallest_peak_gib']:.1f} GiB"],
    }
    for page, phrases in expected.items():
        assert [phrase for phrase in phrases if phrase not in (ROOT / page).read_text("utf-8")] == []


def test_the_findings_in_words():
    results = {case: study_results.load(case)["methods"] for case in study_results.CASES}
    leaders = {case: max(rows, key=lambda method: rows[method]["reduction"]) for case, rows in results.items()}
    assert leaders["flowers"] == leaders["canny"] == "guided_reward"
    assert results["ade20k"]["guided_reward"]["over_free_ci"][1] < 0
    for rows in results.values():
        assert all(row["search"]["is_a_peak"] for row in rows.values())
        others = [rows[method]["reduction"] for method in ("dpo", "reward") if method in rows]
        assert others == pytest.approx([rows["cpo_paper"]["reduction"]] * len(others), abs=2)
    over = [(case, method) for case, rows in results.items() for method in rows if rows[method]["fid_ratio"] > 1.01]
    assert over == [("flowers", "cpo_paper"), ("flowers", "cpo"), ("ade20k", "guided")]


def test_the_readmes_loss():
    (code,) = code_blocks("../README.md")
    errors, pretrain = 0.05 * torch.rand(2, 2, 64), torch.rand(64)
    names = {"policy": 0, "reference": 1, "true_condition": 0, "detected_condition": 1, "diffusion_loss": pretrain}
    names |= {"error": lambda *index: errors[index], "alpha": 50.0, "margin": 0.01, "reg_weight": 0.05, "torch": torch}
    exec(code, names)
    d_theta, d_ref = (loss.difference(*pair) for pair in errors)
    assert torch.allclose(names["total"], loss.total_loss(loss.cpo_loss(d_theta, d_ref, 50.0, 0.01), pretrain, 0.05))
