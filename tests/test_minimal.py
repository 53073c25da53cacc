import re
from pathlib import Path

import pytest

from fcnn_lightning.examples import minimal


def test_it_is_short_and_borrows_only_the_data():
    source = Path(minimal.__file__).read_text()
    assert len(source.splitlines()) <= 120
    assert re.findall(r"^(?:from|import) ((?:\.|fcnn)\S*)", source, re.MULTILINE) == ["fcnn_lightning.data.sources"]


@pytest.mark.slow
@pytest.mark.full_data
def test_it_reaches_about_90_percent(capsys):
    minimal.main()
    assert float(re.fullmatch(r"test accuracy ([\d.]+)%", capsys.readouterr().out.splitlines()[-1])[1]) >= 89.7
