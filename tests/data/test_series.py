import numpy as np
import pandas as pd
import pytest

import transformer_jax as tj
from transformer_jax.data.config import DataConfig
from transformer_jax.data.series import read_series

DAYS = pd.date_range("2024-01-01", periods=20)


def read(tmp_path, dates, row="{},{}.5", header="Date,price", **settings):
    rows = [row.format(date, number) for number, date in enumerate(dates)]
    (tmp_path / "a.csv").write_text("\r\n".join([header, *rows]), "utf-8-sig")
    return read_series(str(tmp_path / "a.csv"), DataConfig(**settings))


@pytest.mark.parametrize(
    "form", ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%d %b %Y", "%Y%m%d"]
)
def test_dates_in_any_spelling_with_semicolons_and_decimal_commas_are_the_same(form, tmp_path):
    table = read(tmp_path, DAYS.strftime(form), "ACME;{};{},5", "Prices\r\n\r\nname; DATE ;price")
    assert (list(table.dates), table.names) == (list(DAYS), ["price"])
    assert table.values[:, 0].tolist() == list(np.arange(20) + 0.5)


@pytest.mark.parametrize(
    ("step", "season"),
    [("15min", 96), ("h", 24), ("D", 7), ("B", 5), ("W", 52), ("MS", 12), ("ME", 12), ("QS", 4)],
)
def test_the_next_dates_and_the_season_follow_the_calendar(step, season, tmp_path):
    dates = pd.date_range("2023-01-01", periods=30, freq=step)
    table = read(tmp_path, dates[:24])
    assert (list(table.next_dates(6)), table.calendar.season) == (list(dates[24:]), season)


@pytest.mark.parametrize("step", ["h", "D"])
def test_summer_time_is_no_gap(step, tmp_path):
    dates = pd.date_range("2024-03-30", periods=60, freq=step, tz="Europe/Berlin")
    assert len(read(tmp_path, dates).dates) == 60


def test_prices_may_skip_holidays_and_come_newest_first_with_a_word_of_each(tmp_path, caplog):
    dates = pd.bdate_range("2024-01-01", periods=20).delete(10)
    table = read(tmp_path, dates[::-1])
    assert (list(table.dates), table.values[0, 0]) == (list(dates), 18.5)
    assert "line 10: weekdays are missing" in caplog.text
    assert "newest date comes first" in caplog.text


@pytest.mark.parametrize(
    ("dates", "message"),
    [
        (DAYS.delete(5), "line 7: 2024-01-07.* leaves a gap"),
        (DAYS[[0, 1, 3, 2, 4, 5, 6]], "line 5: 2024-01-03.* out of order"),
        (DAYS[[0, 1, 2, 2, 3, 4]], "line 5: .* comes twice"),
        (["2024-01-01", "2024-01-02", "soon", "2024-01-04"], "line 4: 'soon' is not a date"),
        (DAYS[:9].strftime("%d/%m/%Y"), "either way round"),
    ],
)
def test_a_fault_in_the_dates_names_its_line(dates, message, tmp_path):
    with pytest.raises(tj.UserError, match=message):
        read(tmp_path, dates)


def test_a_cell_that_is_no_number_names_its_line(tmp_path):
    with pytest.raises(tj.UserError, match=r"line 2: price is '\$0'"):
        read(tmp_path, DAYS, "{},${}")


@pytest.mark.parametrize("row", ["{};1.200;{},5", '{},"1,200",{}.5', "{};1\xa0200;{}.5"])
def test_the_whole_table_tells_thousands_from_decimals(row, tmp_path):
    table = read(tmp_path, DAYS, row, row[2].join(["date", "sales", "price"]))
    assert table.values[3].tolist() == [1200, 3.5]


def test_a_number_that_could_be_read_either_way_names_its_line(tmp_path):
    with pytest.raises(tj.UserError, match=r"line 2: 1.200 could be 1.2 or 1200"):
        read(tmp_path, DAYS, "{};1.200", "date;sales")
