import numpy as np
import pandas as pd
import pytest

import transformer_jax as tj
from transformer_jax import cli

DATES = pd.date_range("2020-01-01", periods=400)
WAVE = np.sin(np.arange(412) * 2 * np.pi / 10)
SETTINGS = {"model.context": 30, "model.horizon": 12, "model.patch_size": 10, "model.layers": 1}
SETTINGS |= {"data.split": "240,60,80", "train.steps": 200, "train.batch_size": 32}
SETTINGS |= {"optimizer.learning_rate": 0.02, "model.dropout": 0, "train.average": 0}


def write(path, rows=slice(400), later=0):
    columns = {"small": WAVE[:400] + later * (np.arange(400) >= 240), "large": 1e9 + 5 * WAVE[:400]}
    pd.DataFrame({"date": DATES, **columns})[rows].to_csv(path, index=False)
    return path


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("series")
    return tj.train(
        "forecasting", folder / "run", SETTINGS | {"data.train": write(folder / "a.csv")}
    )


def test_the_test_part_is_scored_beside_baselines_in_the_training_parts_units(trained):
    scores, starts = tj.evaluate(trained), np.arange(300, 369)[:, None]
    future, steps = WAVE[starts + np.arange(12)], np.arange(12) % 7 - 7
    assert scores["examples"] == 2 * 69
    for name, told in (("last_value", WAVE[starts - 1]), ("seasonal", WAVE[starts + steps])):
        expected = np.mean((told - future) ** 2) / WAVE[:240].var()
        assert scores[f"{name}_mse"] == pytest.approx(expected, rel=1e-3)
    assert scores["mse"] < 0.02


def test_no_date_that_training_saw_is_scored_from_another_file(trained, tmp_path):
    excerpt = write(tmp_path / "b.csv", slice(200, 330))
    assert tj.evaluate(trained, {"data.test": excerpt})["examples"] == 2 * (30 - 12 + 1)


def test_nothing_after_the_training_part_reaches_a_batch_or_the_scale(tmp_path):
    def batches(later):
        settings = SETTINGS | {
            "data.train": write(tmp_path / "a.csv", later=later),
            "train.steps": 13,
        }
        return np.concatenate(
            [
                np.hstack([b["past"], b["future"]])
                for b in tj.prepare("forecasting", settings).batches()
            ]
        )

    assert np.array_equal(batches(0), batches(100))


def test_a_forecast_has_the_next_dates_and_ordered_bands_in_the_series_unit(
    trained, tmp_path, capsys
):
    arguments = ["--input", str(write(tmp_path / "a.csv")), "--plot", str(tmp_path / "a.png")]
    with pytest.raises(SystemExit, match="0"):
        cli.main(["predict", trained.path, *arguments])
    (tmp_path / "out.csv").write_text(capsys.readouterr().out)
    found = pd.read_csv(tmp_path / "out.csv", index_col=["series", "date"]).loc["large"]
    assert list(found.index[[0, -1]]) == ["2021-02-04", "2021-02-15"]
    np.testing.assert_allclose(found["q50"] - 1e9, 5 * WAVE[400:], atol=1)
    assert (np.diff(found.to_numpy(), axis=1) >= 0).all()
    assert tj.load(trained).attention(tmp_path / "a.csv").views[0].keys[-1] == "2021-02-03"


@pytest.mark.parametrize(
    ("quantiles", "printed"),
    [
        (5 + np.arange(5) / 3, "5,5.333,5.667,6,6.333"),
        (1e9 + np.arange(5) / 30, "1000000000,1000000000.0333,1000000000.0667,1000000000.1,"),
        (np.arange(5) / 3e6, "0,3.33e-07,6.67e-07,1e-06,1.333e-06"),
        (np.full(5, 0.123456), "0.123456,0.123456,"),
    ],
)
def test_a_forecast_is_printed_to_four_digits_of_its_bands_width(trained, quantiles, printed):
    bands = {f"q{n}": [x] for n, x in zip((10, 25, 50, 75, 90), quantiles.tolist(), strict=True)}
    table = tj.load(trained).task.show(None, {"dates": ["2021-02-04"], "series": {"x": bands}})
    assert table.splitlines()[1].startswith(f"2021-02-04,x,{printed}")


def test_a_series_that_is_too_short_gets_advice(tmp_path):
    with pytest.raises(tj.UserError, match=r"280 rows: too few for model\.horizon=96"):
        tj.prepare("forecasting", {"data.train": write(tmp_path / "a.csv")})
