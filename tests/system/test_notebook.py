from pathlib import Path

import nbformat
from nbclient import NotebookClient

NOTEBOOK_FILE = Path(__file__).parents[2] / "examples" / "rank_and_rehearse.ipynb"
ASSERTIONS = """
assert found.loc[60, "with sites"] > found.loc[60, "without sites"] > found.loc[60, "random order"]
assert means.loc[("audit", 60), "fixed"] > 2 * means.loc[("uniform", 60), "fixed"]
assert classifier.score(test, test["truth"]) > 0.8
"""


def test_notebook_runs_quietly_and_shows_what_it_claims(tmp_path):
    notebook = nbformat.read(NOTEBOOK_FILE, nbformat.NO_CONVERT)
    notebook.cells.append(nbformat.v4.new_code_cell(ASSERTIONS))
    NotebookClient(notebook).execute(cwd=tmp_path)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert [output.text for output in outputs if output.get("name") == "stderr"] == []
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 2
    assert list(tmp_path.iterdir()) == []
