"""Dates and periods in any spelling, by Polars and, for a single cell, by the standard library."""

from datetime import date, datetime, timedelta

import numpy as np
import polars as pl
import pytest

from flatgrad.errors import FlatgradError
from flatgrad.tables.reading import dates
from tests.tables.test_published_tables import encoded, trained
from tests.tables.test_tables import read, with_column

pytestmark = pytest.mark.filterwarnings("ignore::flatgrad.FlatgradWarning")

SPELLINGS = {
    "2024-03-09": ["2024-03-09", "2024/3/9", "9.3.2024", "09/03/24", "9-Mar-24", "March 9, 2024", " 9 MAR. 2024 "],
    "2024-10-09 18:05:07.25": ["2024-10-09T18:05:07.250", "2024-10-09 18:05:07,25+05:30", "9 Oct 2024, 6:05:07.25 PM"],
    "2024-08-09 00:30": ["9 August 2024 12:30am", "2024-08-09t00:30Z", "2024-08-09 00:30:00.000000000 UTC"],
    "2024-08-09 00:20": ["2024-08-09 0:20 am", "9.8.2024 00:20AM"],
    "2024-08-09 16:20": ["2024-08-09 16:20 PM", "9 Aug 2024 4:20 pm"],
    "1969-09-30": ["30 Sept 69", "1969-Sep-30"],
    "2000-01-01 18:30": ["18:30", "6:30:00 pm", "18:30-05:00"],
    "2024-10-01": ["2024-10", "2024M10", "Oct 2024", "2024 OCT", "10/2024", "2024-Q4", "2024Q4", "Q4 2024"],
    "2024-07-01": ["2024-S2", "H2 2024", "2024-W27"],
}


def days_to(moment):
    return (datetime.fromisoformat(moment) - datetime(2000, 1, 1)) / timedelta(days=1)


@pytest.mark.parametrize("moment", SPELLINGS)
def test_spellings(moment):
    expected = [days_to(moment)] * len(texts := SPELLINGS[moment])
    assert dates.read_days(pl.Series(texts), True).tolist() == pytest.approx(expected, abs=1e-9)
    assert [dates.day_of(text, True) for text in texts] == pytest.approx(expected, abs=1e-9)


def test_what_is_no_date():
    texts = ["2023-02-29", "31/04/2024", "2024-13", "2024-Q5", "25:00", "12", "May", "2024-03-09 noon", "", "1-2"]
    assert np.isnan(dates.read_days(pl.Series([*texts, None]), True)).all()
    assert np.isnan([dates.day_of(text, True) for text in texts]).all()


def test_midnight_may_end_a_day():
    assert dates.read_days(pl.Series(["9.3.2024 24:00"]), True) == days_to("2024-03-10")
    assert dates.day_of("9.3.2024 24:00", True) != days_to("2024-03-09 23:59:59")


def test_the_day_of_the_month_through_leap_years_and_centuries():
    steps = np.arange(-40_000, 40_000, 7)
    expected = [(date(2000, 1, 1) + timedelta(step)).day for step in steps.tolist()]
    assert dates.calendar(steps + 0.75, "monthday").tolist() == expected


def test_an_order_that_nothing_shows_is_asked_for(text):
    path = with_column(text, "a", ["03/04/2024", "05/04/2024"] * 2)
    with pytest.raises(FlatgradError, match="--date-order dmy or --date-order mdy"):
        read(path)
    assert read(path, date_order="dmy").x[0][0] == days_to("2024-04-03")
    assert read(path, date_order="mdy").x[0][0] == days_to("2024-03-04")
    shown = text("a,b,label\n03/04/2024,13/04/2024,p\n05/04/2024,14/04/2024,q\n")
    assert read(shown).x[0][0] == days_to("2024-04-03")
    with pytest.raises(FlatgradError, match=r"with the day first.* date_order='mdy'"):
        encoded(trained(shown), text("a,b\n04/13/2024,04/13/2024\n", "new.csv"))


def test_a_short_year_in_front_is_not_taken_for_the_day(text):
    with pytest.raises(FlatgradError, match="could start with the year"):
        read(with_column(text, "a", [f"24-03-{day:02}" for day in range(1, 9)]))


@pytest.mark.parametrize("cells", [["1.2.3", "1.10.2"], ["2009-10", "2010-11"]])
def test_versions_and_seasons_are_categories(text, cells):
    assert f"a is {cells[0]}" in read(with_column(text, "a", cells * 3)).features


def test_a_date_far_from_training_gets_a_note(text):
    encoder = trained(text("a,label\n2023-01-01,p\n2023-03-01,q\n"))
    with pytest.warns(UserWarning, match="far outside the training range, 2023-01-01 to 2023-03-01"):
        encoded(encoder, {"a": ["2034-06-01"]})
