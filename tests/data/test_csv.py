import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from fcnn_lightning import InputError
from fcnn_lightning.data.reading import csv_table, idx
from fcnn_lightning.data.reading.files import File

from .writers import as_text, idx_bytes, put, table


def read(content):
    with tempfile.TemporaryDirectory() as folder:
        return csv_table.read(File(put(f"{folder}/rows.csv", content)), None)


def pixels_as(rows, spell):
    return [rows[0], *([row[0], *(spell(int(cell)) for cell in row[1:])] for row in rows[1:])]


def with_index(rows, name=""):
    return [[name if n == 0 else str(n - 1), *row] for n, row in enumerate(rows)]


VARIANTS = {
    "plain": as_text,
    "no header": lambda rows: as_text(rows[1:]),
    "index": lambda rows: as_text(with_index(rows)),
    "index twice": lambda rows: as_text(with_index(with_index(rows, "Unnamed: 0"))),
    "index, no header": lambda rows: as_text(with_index(rows)[1:]),
    "numbered header": lambda rows: as_text(with_index([list(map(str, range(785))), *rows[1:]])),
    "fractions": lambda rows: as_text(pixels_as(rows, lambda v: f"{v / 255:.4f}")),
    "whole floats": lambda rows: as_text(pixels_as(rows, lambda v: f"{v:.1f}")),
    "savetxt": lambda rows: as_text([[f"{int(cell):.18e}" for cell in row] for row in rows[1:]]),
    "decimal commas": lambda rows: as_text(pixels_as(rows, lambda v: f"{v / 255:.4f}".replace(".", ",")), ";"),
    "excel": lambda rows: "\ufeffsep=;\r\n" + as_text(rows, ";", "\r\n"),
    "utf-16 tabs": lambda rows: as_text(rows, "\t").encode("utf-16"),
    "old mac": lambda rows: as_text(rows, end="\r"),
    "blank rows": lambda rows: as_text([[], rows[0], [""] * 785, *rows[1:], [], []]),
    "title": lambda rows: as_text([["Fashion, my export"] + [""] * 783, [], *rows]),
    "capitals": lambda rows: as_text(rows).upper(),
    "quoted": lambda rows: as_text([[f'"{cell}"' for cell in row] for row in rows]),
    "spaces": lambda rows: as_text(rows, ", "),
    "trailing commas": lambda rows: as_text(rows, end=",,\n"),
    "label last": lambda rows: as_text([[*row[1:], row[0]] for row in rows]),
    "label last, no header": lambda rows: as_text([[*row[1:], row[0]] for row in rows[1:]]),
    "columns reversed": lambda rows: as_text([row[::-1] for row in rows]),
    "notes over two lines": lambda rows: as_text([["notes" if row is rows[0] else '"a\nb"', *row] for row in rows]),
    "notes column": lambda rows: as_text([[*row, "notes" if row is rows[0] else '"a, b"'] for row in rows]),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_spelling_gives_the_same_rows(variant, sample):
    images, labels = sample.train.images[:20].numpy(), sample.train.labels[:20].numpy()
    rows = read(VARIANTS[variant](table(images, labels)))
    np.testing.assert_array_equal(rows.images, images)
    np.testing.assert_array_equal(rows.labels, labels)


@pytest.mark.parametrize(
    ("column", "cells", "message"),
    [
        (5, [], "783 pixels, expected 784"),
        (5, ["1", "1"], "785 pixels, expected 784"),
        (5, ["256"], "pixel 5, 256, is outside 0-255"),
        (5, ["-1"], "pixel 5, -1, is outside"),
        (5, ["4294967297"], "pixel 5, .* is outside"),
        (5, ["0.5"], "pixel 5, 0.5, is a fraction"),
        (5, ["nan"], "pixel 5, nan, is outside"),
        (5, [""], "pixel 5 is ''"),
        (0, [""], "the label is missing"),
        (0, ["oops"], "the label is 'oops'"),
        (0, ["1.5"], "the label is '1.5'"),
    ],
)
@pytest.mark.parametrize("row", [1, 700])
def test_a_bad_cell_is_named_with_its_line(column, cells, message, row, sample):
    rows = table(sample.train.images[:720].numpy(), sample.train.labels.tolist())
    rows[row][column : column + 1] = cells
    with pytest.raises(InputError, match=f"rows.csv, line {row + 2}: {message}"):
        read("\n" + as_text(rows))


@pytest.mark.parametrize("label_last", [False, True])
@pytest.mark.parametrize("invert", [0, 255])
def test_the_label_column_is_found_in_a_file_sorted_by_class(label_last, invert, sample):
    part = sample.test[sample.test.labels.argsort()[:400]]
    rows = table(part.images.numpy() ^ np.uint8(invert), part.labels.tolist())[1:]
    assert (
        read(as_text([*row[1:], row[0]] if label_last else row for row in rows)).labels.tolist() == part.labels.tolist()
    )


def test_a_large_value_among_fractions_is_refused():
    with pytest.raises(InputError, match=r"line 2: pixel 3, 1\.5, is outside 0-1"):
        read("0,0.1,0.2,0.3,0.4\n1,0.1,0.2,1.5,0.4\n")


def test_dark_first_rows_do_not_decide_the_scale(monkeypatch):
    monkeypatch.setattr(csv_table, "BLOCK_PIXELS", 1)
    assert read("label,p1,p2,p3,p4\n0,0,1,0,1\n1,0,200,0,1\n").images.flatten().tolist() == [0, 1, 0, 1, 0, 200, 0, 1]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_labels_can_be_words(encoding):
    text = 'label,p1,p2,p3,p4\n"Shirt, long",0,9,0,1\nRöcke,0,200,0,1\n'
    assert read(text.encode(encoding)).labels.tolist() == ["Shirt, long", "Röcke"]


def test_two_spellings_of_a_label_do_not_become_two_classes():
    def labelled(*labels):
        return read("label,p1,p2,p3,p4\n" + "".join(f"{label},0,9,0,1\n" for label in labels)).labels.tolist()

    assert labelled("a", "A", "Ro\u0308cke", "Röcke") == ["a", "A", "Röcke", "Röcke"]
    with pytest.raises(InputError, match=r"line 2: the label 'coat\.' is 'Coat' elsewhere"):
        labelled("coat.", "Coat", "Coat")


IMAGES = st.integers(2, 5).flatmap(
    lambda side: arrays(np.uint8, st.tuples(st.integers(1, 6), st.just(side), st.just(side)))
)


@given(IMAGES.filter(lambda images: images.max() > 1), st.sampled_from(",;\t"), st.sampled_from(["\n", "\r\n"]))
def test_any_table_reads_back(images, delimiter, end):
    rows = read(as_text(table(images, range(len(images))), delimiter, end))
    np.testing.assert_array_equal(rows.images, images)
    assert rows.labels.tolist() == list(range(len(images)))


@given(IMAGES, st.data())
def test_a_mangled_table_is_read_or_refused_but_never_crashes(images, data):
    text = as_text(table(images, range(len(images))))
    start = data.draw(st.integers(0, len(text)))
    text = (
        text[:start] + data.draw(st.text('019,;."\n -ex\0', max_size=6)) + text[start + data.draw(st.integers(0, 40)) :]
    )
    try:
        assert read(text).images.dtype == np.uint8
    except InputError as error:
        assert "rows.csv" in str(error)


@given(IMAGES, st.data())
def test_any_idx_file_reads_back_and_any_cut_is_refused(images, data):
    with tempfile.TemporaryDirectory() as folder:
        file = File(put(Path(folder, "images"), content := idx_bytes(images)))
        np.testing.assert_array_equal(idx.read_array(file, 3), images)
        put(file.path, content[: data.draw(st.integers(0, len(content) - 1))])
        with pytest.raises(InputError, match="images"):
            idx.read_array(file, 3)
