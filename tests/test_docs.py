"""The generated API reference and the quickstart notebook."""

import json
from pathlib import Path

import api_reference
import pytest

DOCS = Path(__file__).parents[1] / "docs"


def test_api_page_is_up_to_date():
    expected = api_reference.render_api_page() + "\n"
    assert (DOCS / "api.md").read_text() == expected, "run scripts/generate_docs"


@pytest.mark.slow
def test_quickstart_trains_evaluates_and_exports(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for cell in json.loads((DOCS / "quickstart.ipynb").read_text())["cells"]:
        if cell["cell_type"] == "code":
            assert cell["outputs"] == [], "clear the notebook's outputs"
            exec(compile("".join(cell["source"]), f"cell {cell['id']}", "exec"), namespace)

    training_curve, evaluation_curve = (line.get_ydata() for line in namespace["axes"].lines)
    namespace["plt"].close(namespace["figure"])
    assert training_curve[-1] > training_curve[0]
    assert len(evaluation_curve) > 1
    assert (tmp_path / "checkpoints" / "quickstart.onnx").is_file()
    # Zero actions return about 25, and the maximum is 1,000.
    assert namespace["result"].best_return > 900
    assert namespace["evaluation"]["mean_return"] > 500
    assert namespace["episode_return"] > 100
