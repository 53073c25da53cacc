import re
from pathlib import Path

import pytest
from PIL import Image

from fcnn_lightning import train

from ..commands import call
from ..data.writers import as_text, put, table
from ..recipes import SMALL


@pytest.mark.slow
def test_the_page_is_self_contained_and_users_names_stay_text(sample):
    names = ["<script>alert(1)</script>", r"$\nonsense$", "服"]
    rows = table(sample.train.images[:300].numpy(), [names[label % 3] for label in sample.train.labels[:300]])
    run = train("cpu", SMALL | {"data.source": put("<b>.csv", as_text(rows))}, run_dir="<i>run")
    status, out, err = call("report", run.path)
    page = Path(out.strip()).read_text()
    assert (status, "Warning" in err) == (0, False)
    assert "&lt;script&gt;alert(1)" in page
    assert not re.search("<(script|b|i)>", page + run._repr_html_())
    assert re.findall(r'(?:src|href)="(.{5})', page) == ["data:"] * 6
    assert f"{run.result['test_accuracy']:.2%}" in page
    assert [Image.open(path).format for path in run.path.glob("report-*.png")] == ["PNG"] * 6
    assert run.plot()._repr_png_().startswith(b"\x89PNG")
