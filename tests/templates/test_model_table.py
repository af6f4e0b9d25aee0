import runpy
from pathlib import Path


def test_the_table_of_model_families_is_current():
    script = runpy.run_path(str(Path(__file__).parents[2] / "docs/model_table.py"))
    assert script["PAGE"].read_text() == script["page"](), "Run `python -m docs.model_table`."
