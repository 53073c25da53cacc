import unicodedata

import numpy as np
import pytest

from fcnn_lightning import InputError
from fcnn_lightning.data.reading.detect import read_path

from .writers import as_text, png, put

LABELS = ["Röcke", "Coat", "Ankle boot"] * 4
ROWS = [["file", "label"], *([f"ä/{n:02}.png", label] for n, label in enumerate(LABELS))]
VARIANTS = {
    "plain": as_text(ROWS),
    "no header": as_text(ROWS[1:]),
    "other column names": as_text([["name", "kind"], *ROWS[1:]]),
    "a title": as_text([["My pictures", ""], [], *ROWS]),
    "a title of two cells": as_text([["Exported", "in May"], *ROWS]),
    "a title, no header": as_text([["My pictures"], *ROWS[1:]]),
    "excel": "\ufeffsep=;\r\n" + as_text(ROWS, ";", "\r\n"),
    "utf-16 tabs": as_text(ROWS, "\t").encode("utf-16"),
    "windows": as_text(ROWS).replace("/", "\\").encode("cp1252"),
    "accents apart": unicodedata.normalize("NFD", as_text(ROWS)),
    "columns reversed": as_text(row[::-1] for row in ROWS),
    "many empty columns": as_text(ROWS, end="," * 40 + "\n"),
    "notes": as_text([[*ROWS[0], "notes"], *([*row, '"' + "a, " * 40 + '"'] for row in ROWS[1:])]),
    "labels over two lines": as_text(ROWS).replace("Ankle boot", '"Ankle\nboot"'),
    "notes over several lines": as_text(
        [["notes", *ROWS[0], "more"], *(['"a ""b"";\r\n\r\nc; d; e\n"', *row, '"f\n03.png,Coat"'] for row in ROWS[1:])]
    ),
    "stray quotes": as_text(ROWS).replace("Coat", '"Coat'),
    "ids without their zeros": as_text([["id", "class"], *([str(n), label] for n, label in enumerate(LABELS))]),
    "ids as floats": as_text([["id", "class"], *([f"{n}.0", label] for n, label in enumerate(LABELS))]),
}


def read(content, folder):
    for n in range(12):
        put(f"ä/{n:02}.png", png(np.full((4, 4), n, np.uint8)))
    put("labels.csv", content)
    (rows,) = read_path(folder, other_splits=True)
    return rows


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_spelling_gives_the_same_labels(variant, tmp_path, capsys):
    rows = read(VARIANTS[variant], tmp_path)
    assert (rows.images[:, 0, 0].tolist(), rows.labels.tolist()) == (list(range(12)), LABELS)
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("cell", "message"),
    [("n/a", "line 4: the label is 'n/a'"), ("coat", "line 4: the label 'coat'"), ("x" * 200_000, "not a CSV table")],
    ids=["missing", "misspelt", "endless"],
)
def test_a_bad_label_is_named_with_its_line(cell, message, tmp_path):
    with pytest.raises(InputError, match=rf"labels\.csv.*{message}"):
        read(as_text([*ROWS[:3], [ROWS[3][0], cell], *ROWS[4:]]), tmp_path)


def test_lines_are_counted_as_in_the_file_after_a_cell_with_a_line_break(tmp_path):
    with pytest.raises(InputError, match="line 4: the label is 'n/a'"):
        read(as_text([ROWS[0], [ROWS[1][0], '"Ankle\nboot"'], [ROWS[2][0], "n/a"], *ROWS[3:]]), tmp_path)


@pytest.mark.parametrize("content", ["", "file,label\n", "file,label\nother.png,Coat\n", "file,label\n00.png,\n"])
def test_a_table_that_labels_nothing_gets_a_word(content, tmp_path, capsys):
    read(content, tmp_path)
    assert "it gives no labels for the pictures" in capsys.readouterr().err
