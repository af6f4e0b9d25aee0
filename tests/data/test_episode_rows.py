import pytest

from rollbook.config.schema import TaskSet
from rollbook.data.dataset import TaskDataset
from rollbook.data.episode_rows import group_rows


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        (
            "spreadsheet.csv",
            "Prompt;Response;Reward;Episode ID;Group ID\np;x;0,5;a;1\nq;y;-1.250,25;b;1\np;z;;c;2\n",
            [[("a", 0.5), ("b", -1250.25)], [("c", None)]],
        ),
        ("pandas.csv", "prompt;response;reward\np;x;0.125\np;y;1.500\n", [[(None, 0.125), (None, 1.5)]]),
        ("later.csv", "prompt,response,episode_id,group_id\np,x,a,1\nq,y,b,1\n", [[("a", None), ("b", None)]]),
        (
            "sparse.jsonl",
            '{"prompt": "p", "response": "x"}\n{"prompt": "p", "response": "y", "reward": 1}\n',
            [[(None, None), (None, 1)]],
        ),
    ],
)
def test_rows_get_their_rewards_ids_and_groups(tmp_path, name, text, expected):
    (tmp_path / name).write_text(text)
    groups = group_rows(TaskDataset(TaskSet(name="logs", path=tmp_path / name), "sft"))
    assert [[(row.episode_id, row.reward) for row in group] for group in groups] == expected
