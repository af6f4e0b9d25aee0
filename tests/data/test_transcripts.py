"""An SFT export shows each response in the context that it had."""

import json
from contextlib import closing

from rollbook import Group, open_buffer
from rollbook.buffer.storages import connect
from rollbook.data import export, import_records
from tests.data.test_columns import SYSTEM, assistant, user
from tests.templates import families, scripted


async def forgetful(task, chat):
    await chat.send([SYSTEM, user("one")])
    await chat.send("two")
    del chat.messages[1:3]
    await chat.send("three")


def test_a_rewritten_history_is_another_row_and_roles_survive_an_import(tmp_path):
    responses = [f"{text}<|im_end|>" for text in "ABC"]
    records = scripted.records(families.chat_tokenizer("qwen2_5"), f"{__name__}:forgetful", responses)
    with open_buffer(url := f"sqlite:///{tmp_path}/book.db") as buffer:
        buffer.put([Group(id="g", experiences=records)])
    with closing(connect(url)) as storage:
        export.export(storage, tmp_path / "sft.jsonl", "sft", None)
        export.export(storage, tmp_path / "records.csv", "records", None)
    assert [json.loads(line)["messages"] for line in (tmp_path / "sft.jsonl").read_text().splitlines()] == [
        [SYSTEM, user("one"), assistant("A"), user("two"), assistant("B")],
        [SYSTEM, user("two"), assistant("B", weight=0), user("three"), assistant("C")],
    ]
    [imported] = import_records.read_groups(tmp_path / "records.csv")
    layouts = [record.message_layout for record in imported.group.experiences]
    assert all(layouts) and layouts == [record.message_layout for record in records]
