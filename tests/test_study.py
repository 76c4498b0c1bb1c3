"""The study's search, on landscapes whose best point is known."""

import sys

import pytest
from helpers import ROOT

sys.path.append(str(ROOT / "benchmarks"))
import study


def landscape(reduction, fid_ratio=lambda point: 1.0):
    def trial(point, to_beat):
        merit = reduction(point) - 100 * study.PENALTY * max(0, fid_ratio(point) - 1)
        return {"point": point, "merit": merit, "fid_ratio": fid_ratio(point)}

    return trial


def test_it_climbs_to_the_most_control_at_no_worse_fid():
    trial = landscape(lambda p: 10 * p["control_scale"], lambda p: 0.99 + 0.0075 * (p["control_scale"] - 1))
    found = study.climb([study.STOCK], study.LADDERS, trial)
    assert found["chosen"]["point"]["control_scale"] == 2 and found["is_a_peak"] and found["runs"] == 1


def test_a_second_beginning_finds_a_peak_that_the_first_cannot_reach():
    trial = landscape(lambda p: {1: 5, 3: 20, 4: 30}.get(p["control_scale"], 0))
    firsts = [study.STOCK, study.STOCK | {"control_scale": 3}]
    assert [study.climb(firsts[:count], study.LADDERS, trial)["chosen"]["merit"] for count in (1, 2)] == [5, 30]


def test_a_search_that_runs_out_says_so(monkeypatch):
    monkeypatch.setattr(study, "MOST_RUNS", 3)
    trial = landscape(lambda p: study.LADDERS["lr"].index(p["lr"]))
    found = study.climb([study.STOCK | {"steps": 15, "lr": 1e-5}], study.LADDERS, trial)
    assert (found["chosen"]["point"]["lr"], found["runs"], found["is_a_peak"]) == (1e-4, 3, False)


def test_its_scores_are_evaluations(tmp_path):
    import cpo

    flags = {"task": "canny", "tiny": True, "sampler_steps": 2}
    case = study.Case(flags, "scenes:train", [], {"data": "scenes-8:test"})
    bench, start, setting = study.Study(case, tmp_path), {"controlnet": "start"}, {"control_scale": 2}
    row = bench.row([bench.tested(start, study.STOCK | setting)])
    first, second = cpo.evaluate(**flags, **case.test, control_scale=[1, 2], out="out")["rows"]
    assert row["reduction"] == pytest.approx(second["error_reduction"])
    assert row["reduction_ci"] == pytest.approx(second["error_reduction_ci"])
    assert row["fid_ratio"] == pytest.approx(second["fid"] / first["fid"], rel=1e-4)
    assert row["colour_shift"] == pytest.approx(second["colour_shift"], rel=1e-4)
