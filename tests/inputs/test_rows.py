"""Every row of a file is accounted for, and none becomes the header."""

import csv
import io
import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from handgrad.errors import UserError
from samples import load, noted, plants, reviews


def account(data):
    (line,) = (note for note in data.notes if note.startswith("rows: "))
    read, used, left_out = map(int, re.match(r"rows: (\d+) read, (\d+) used, (\d+)", line).groups())
    assert left_out == sum(map(int, re.findall(r"; (\d+) [^;]*, from line", line)))
    return read, used, left_out


CELLS = {
    "whole": lambda random: str(random.integers(200)),
    "fraction": lambda random: f"{random.normal():.2f}",
    "label": lambda random: random.choice(["red", "Average", "target", "a, b", "y"]),
    "date": lambda random: f"2021-03-{random.integers(1, 29):02}",
    "sentence": lambda random: " ".join(random.choice(["so", "it", '"is"', "not\n", "x,"], 7)),
}


@settings(max_examples=150)
@given(st.data())
def test_rows_read_are_rows_used_plus_rows_reported(data):
    draw = data.draw
    random = np.random.default_rng(draw(st.integers(0, 10**6)))
    kinds = ["fraction", *draw(st.lists(st.sampled_from(list(CELLS)), max_size=4))]
    labels = draw(st.sampled_from([["0", "1"], ["target", "other"], ["Total", "mean"]]))
    header = [f"c{place}" for place in range(len(kinds))] + ["target"]
    has_header, rows, labelled = draw(st.booleans()), [], 0
    for place in range(draw(st.integers(30, 60))):
        cells = [CELLS[kind](random) if random.random() > 0.05 else "" for kind in kinds]
        row = [*cells, random.choice(labels)]
        accident = random.integers(30) if place else 9
        if accident == 0:
            row[0], row[-1] = "0.5", random.choice(["", "?"])
        elif accident == 1:
            row = [""] * len(row)
        elif accident == 2 and has_header:
            row = header
        else:
            labelled += 1
        rows.append(row)
    remarks = [["Source: a survey"]] * draw(st.integers(0, 2))
    titles = [["A survey"], []] * draw(st.integers(0, 2))
    text = io.StringIO()
    writer = csv.writer(
        text,
        delimiter=draw(st.sampled_from(",;\t|")),
        lineterminator=draw(st.sampled_from(["\n", "\r\n"])),
        quoting=draw(st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])),
    )
    writer.writerows(titles + [header] * has_header + rows + remarks)
    try:
        found = load(text.getvalue(), target=len(header))
    except UserError as error:
        if "data.header" not in str(error):  # the only thing that such a file can leave open
            raise
        found = load(text.getvalue(), target=len(header), header=has_header)
    read, used, left_out = account(found)
    assert read == used + left_out == len(rows) + len(remarks)
    assert used == labelled == sum(map(len, found.splits.values()))


@pytest.mark.parametrize("separator", [",", "\t", " "])
def test_without_a_header_the_target_is_a_position(separator):
    frame = plants().assign(kind=[2, 1, 5] * 40)
    text = frame.to_csv(index=False, header=False, sep=separator)
    data = load(text, target=1)
    assert account(data) == (120, 120, 0)
    assert data.preparation.targets.names == ["1", "2", "5"]
    with pytest.raises(UserError, match=r"no header.*columns are 1 \('2'\), 2 \('10.13'\)"):
        load(text, target="kind")


def test_a_label_is_no_header():
    frame = reviews()[["verdict", "review"]]
    with pytest.raises(UserError, match="no column 'good'"):
        load(frame[1:].to_csv(index=False, header=False), target="good")
    named = load(frame.rename(columns={"verdict": "good"}), target="good")
    assert account(named) == (300, 300, 0)


@pytest.mark.parametrize(("names", "target"), [(range(5), "0"), (range(1990, 1995), "1994")])
def test_numbers_can_be_names(names, target):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 5)), columns=names)
    data = load(frame, target=target)
    assert (data.preparation.target, account(data)) == (target, (40, 40, 0))


def test_a_first_row_that_could_be_either_is_asked_about():
    text = "0,1\n" + "\n".join(f"{n % 7}.5,{n % 2}" for n in range(40))
    with pytest.raises(UserError, match=r"line 1: '0, 1' may be the header.*data\.header"):
        load(text, target=2)
    assert account(load(text, target=2, header=False))[0] == 41
    assert account(load(text, target=1, header=True))[0] == 40


def test_a_last_row_is_a_summary_only_if_its_cells_say_so():
    frame = plants()[["soil", "mass", "kind"]]
    assert account(load(frame.to_csv(index=False) + "Average,17,Fern"))[2] == 0
    summed = load(frame.to_csv(index=False) + f"Average,{frame['mass'].mean():.1f},Fern")
    assert noted(summed, "rows: 121 read, 120 used, 1 left out; 1 summing up the others")
