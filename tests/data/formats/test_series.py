import numpy as np
import pandas as pd
import pytest

import transformer_jax as tj
from transformer_jax.data.config import DataConfig
from transformer_jax.data.formats.series import read_series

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


@pytest.mark.parametrize(
    ("dates", "following"),
    [
        (["2000-Q2", "2000-Q3", "2000-Q4"], "2001-01-01"),
        (["Q2 2000", "Q3 2000", "Q4 2000"], "2001-01-01"),
        (["202310", "202311", "202312"], "2024-01-01"),
        (["Oct-23", "Nov-23", "Dec-23"], "2024-01-01"),
        (["10/2023", "11/2023", "12/2023"], "2024-01-01"),
        (["2023-W50", "2023-W51", "2023-W52"], "2024-01-01"),
        (["1998", "1999", "2000"], "2001-01-01"),
        (["15/06/67", "15/06/68", "15/06/69"], "1970-06-15"),
        (["3600000000", "3600003600", "3600007200"], "2084-01-29 19:00:00+00:00"),
        ([f"2024-01-01 0{hour}:00:00+09:00" for hour in range(3)], "2024-01-01 03:00:00+09:00"),
        ([f"2024-01-0{day} 00:00:00-05:00" for day in (5, 6, 7)], "2024-01-08 00:00:00-05:00"),
    ],
)
def test_a_forecast_is_dated_after_periods_short_years_and_zones(dates, following, tmp_path):
    assert list(read(tmp_path, dates).next_dates(1).astype(str)) == [following]


@pytest.mark.parametrize(
    ("header", "dates", "last"),
    [
        ("Date,Time", [f"2024-01-01,0{hour}:00" for hour in range(3)], "2024-01-01 02:00"),
        ("year,month", ["2023,11", "2023,12", "2024,1"], "2024-01-01"),
        (",when", [f"{n},2024-01-0{n + 1}" for n in range(3)], "2024-01-03"),
        ("id,date", [f"{n},2024-01-0{n + 1}" for n in range(3)], "2024-01-03"),
    ],
)
def test_the_parts_of_a_date_and_row_numbers_are_no_series(header, dates, last, tmp_path):
    table = read(tmp_path, dates, header=f"{header},Price index")
    assert (table.dates[-1], table.names) == (pd.Timestamp(last), ["Price index"])


def test_series_of_one_name_get_names_of_their_own(tmp_path):
    assert read(tmp_path, DAYS, "{0},{1},-{1}", "date,a,a").names == ["a", "a (2)"]


def test_a_first_row_of_numbers_is_no_header(tmp_path):
    assert len(read(tmp_path, DAYS[1:], header="2024-01-01,7").dates) == 20


@pytest.mark.parametrize("method", ["to_parquet", "to_excel"])
def test_a_series_is_read_from_parquet_and_excel(method, tmp_path):
    path = tmp_path / {"to_parquet": "a.parquet", "to_excel": "a.xlsx"}[method]
    getattr(pd.DataFrame({"date": DAYS, "price": np.arange(20) / 2}), method)(path)
    table = read_series(str(path), DataConfig())
    assert (list(table.dates), table.values[3].tolist()) == (list(DAYS), [1.5])
