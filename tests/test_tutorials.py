import runpy
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

TUTORIALS = Path(__file__).parents[1] / "tutorials"


@pytest.mark.parametrize("path", sorted(TUTORIALS.glob("*.ipynb")), ids=lambda path: path.stem)
def test_notebook_runs(path, monkeypatch):
    monkeypatch.setenv("SMOKE_TEST", "1")
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": TUTORIALS}}).execute()


def test_demo(capsys):
    demo = runpy.run_path(str(TUTORIALS / "demo.py"))
    demo["next_cohort"]()
    demo["batch_from_pool"](patients=500, q=4)
    printed = capsys.readouterr().out
    assert "Best next cohort by posterior MI: 15 mg" in printed
    assert "Picked 4 of 500" in printed
