from rollbook.buffer import retention
from rollbook.launcher import run_dir
from tests.analysis import stories
from tests.records import group


def test_episodes_are_shown_turn_by_turn_with_what_became_of_each(url, rollbook):
    operators = ["mask_response_truncated", {"name": "length_penalty", "per_token": 0.1}]
    group_pks = stories.store(url, [group("other"), stories.agent_group()], operators, truncated_reward=-1.0)
    stories.train(url, 1, group_pks, max_uses=2)
    stories.train(url, 2, group_pks[:1], max_uses=2)
    stories.train(url, 3, group_pks[1:], max_uses=2)
    lines = rollbook("show", url, "agent").out.splitlines()
    assert lines[:4] == [
        "group agent: trained; used in step 1, 3; task look",
        "",
        "episode agent/0: reward 0.5 (before operators: 1)",
        "  turn 0: stop (eos); version 0; trains 2 of 2 sampled tokens [3:5]; "
        "step 1 with advantage +0.936; step 3 with advantage +0.936",
    ]
    text = "\n".join(lines)
    assert "turn 1: stop; version 0; trains 3 of 3 sampled tokens [6:9]" in text
    assert "truncated, response_truncated: length (max_model_len); version 0; trains 0 of 2 sampled tokens;" in text
    assert 'zoom({"by": 2}) -> "<img' in text
    assert "image/0 uint8[16, 24, 3]" in text
    assert '{"rewards": {"right": 1.0}}' in text


def test_a_response_can_neither_steer_the_terminal_nor_forge_a_line(url, rollbook):
    stories.store(url, [stories.agent_group()])
    out = rollbook("show", url, "agent").out
    assert "\x1b" not in out
    assert [line[:15] for line in out.splitlines() if line.startswith("episode")] == [
        f"episode agent/{n}" for n in range(3)
    ]
    assert "dropped by response_truncated" in out


def test_records_of_a_game_policy_are_shown(buffer, url, rollbook):
    buffer.put([stories.doors_group()])
    out = rollbook("show", url, "doors").out
    assert "episode doors/1: reward 1\n  turn 0: stop; trains 2 of 2 sampled tokens [0:2]" in out
    assert "seen float32[2, 3]" in out


def test_a_missing_or_pruned_group_is_explained(url, rollbook):
    stories.train(url, 1, stories.store(url, [group("train:7:0"), group("train:8:0")])[:1])
    assert "ids such as train:8:0." in rollbook("show", url, "train:8", expect=2).err
    stories.write(url, retention.prune, 0)
    assert "pruned by retention" in rollbook("show", url, "train:7:0", expect=2).err


def test_advantages_are_those_of_the_log(finished, rollbook):
    rows = finished.query("SELECT * FROM training_log WHERE step = 2")
    out = rollbook("show", finished.run_dir, rows[0]["group_id"]).out
    advantages = [f"{row['advantage']:+.3f}" for row in rows if row["group_id"] == rows[0]["group_id"]]
    assert [part.split()[0] for part in out.split("step 2 with advantage ")[1:]] == advantages


def test_the_tasks_answer_is_shown(finished, rollbook):
    assert "    answer   | 101\n" in rollbook("show", finished.run_dir, "eval:0@0").out


def test_a_group_that_stored_no_record_shows_its_traceback(url, rollbook):
    stories.fail(url, "train:9:0", "train:9")
    out = rollbook("show", url, "train:9:0").out
    assert out.startswith("group train:9:0: failed; task train:9")
    assert "trace    | File my_workflow.py, line 3" in out


def test_a_password_is_never_printed():
    for url in ("postgresql://me:s3cret@db/book", "postgresql://me@db/book?password=s3cret"):
        assert run_dir.without_password(url) == "postgresql://me@db/book"
