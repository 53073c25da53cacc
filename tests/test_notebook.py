import os
import re
import sys

import nbformat
from nbclient import NotebookClient

from .recipes import ROOT

SHORTER = """
DATA = "sample"
from fcnn_lightning.benchmark import contenders, suite
suite.QUICK_ROWS, suite.BATCH_SIZES, contenders.NAIVE_ROWS = 128, (256,), 2
"""


def test_the_notebook_runs_on_the_sample(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"])
    notebook = nbformat.read(ROOT / "notebooks" / "colab.ipynb", as_version=4)
    next(cell for cell in notebook.cells if "parameters" in cell.metadata.get("tags", [])).source += SHORTER
    NotebookClient(notebook, timeout=900, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    text = "".join(output.get("text", "") + output.get("data", {}).get("text/plain", "") for output in outputs)
    assert any("tensorboard-frame" in output.get("data", {}).get("text/html", "") for output in outputs)
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 3
    for expected in (" updates/s", "Best on validation", "drawing.png: Trouser", "not a fault", "ladder: baseline"):
        assert expected in text
    assert not re.search(r"\w+Warning", text)
