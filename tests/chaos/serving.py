"""Kill `rollbook serve` at random moments under traffic, and check everything that it had acknowledged.

Every kill is a SIGKILL of the serving explorer, and one in four also kills the trainer. At the end, each acknowledged
call and reward must be stored once, nothing else may have trained, and a stateful operator must have counted each
group once.
"""

import functools
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from rollbook.launcher.local import free_port
from tests.chaos import checks
from tests.chaos.traffic import Traffic
from tests.chaos.training import COMPONENTS
from tests.chaos.workers import COMMANDS, Workers
from tests.project import Project

CLIENTS, GROUP_SIZE, GROUPS_PER_STEP = 6, 3, 2
SETTINGS = (
    *("serve.enabled=true", "tasks.eval_path=null", "model.max_response_tokens=200", "model.max_model_len=1000"),
    *(f"explorer.group_size={GROUP_SIZE}", f"trainer.groups_per_step={GROUPS_PER_STEP}", "trainer.steps=null"),
    *("trainer.learning_rate=1e-5", "trainer.save_every=5", f"operators=[{COMPONENTS}:count_groups]"),
)
WAITING_GROUPS = "SELECT DISTINCT group_id FROM experiences WHERE status IN ('ready', 'leased')"


def survive(folder, model, url, rng, kill_count):
    """Serve through `kill_count` kills. Return their counts by victim and moment, and the counts of the traffic."""
    port, kills = free_port("127.0.0.1"), Counter()
    traffic = Traffic(port)
    with Project(folder / "killed", model) as project, ThreadPoolExecutor(CLIENTS) as pool:
        workers = Workers(project, (*SETTINGS, f"serve.port={port}", f"buffer.url={url}"))
        clients = [pool.submit(traffic.run_client, number) for number in range(CLIENTS)]
        try:
            for number in range(1, kill_count + 1):
                moment = "under traffic" if number % 10 else "any time"  # Every tenth kill does not wait for start-up.
                if moment == "under traffic":
                    workers.wait_for_progress(functools.partial(traffic.has_calls, len(traffic.calls) + CLIENTS))
                time.sleep(rng.uniform(0, 0.5))
                victims = workers.kill(["explore"] if number % 4 else COMMANDS)
                kills["+".join(victims), moment] += 1
                workers.start(victims)
            workers.wait_for_progress(lambda: len(traffic.rewards) >= 3 * GROUP_SIZE * GROUPS_PER_STEP)
            traffic.stopping.set()
            workers.wait_for_progress(lambda: all(client.done() for client in clients))
        finally:
            traffic.abandoned.set()
            traffic.stopping.set()
        for client in clients:
            client.result()
        workers.wait_for_progress(lambda: project.step() and len(project.query(WAITING_GROUPS)) < GROUPS_PER_STEP)
        for process in workers.processes.values():
            process.terminate()
        project.finish(*workers.processes.values(), expect=143)
        checks.check_counted_once(project)
        return kills, check_ledger(project, traffic)


def check_ledger(project, traffic):
    stored = project.query(
        "SELECT info ->> 'completion_id' AS id, episode_id, response, raw_reward, truncate_status, "
        "(SELECT count(*) FROM training_log WHERE experience_id = experiences.id) AS uses FROM experiences "
        "UNION ALL SELECT id, episode_id, response, NULL, NULL, NULL FROM pending_calls"
    )
    assert set(Counter(row["id"] for row in stored).values()) == {1}, "a call is stored twice"
    by_id = {row["id"]: row for row in stored}
    for completion_id, (episode_id, text) in traffic.calls.items():
        assert completion_id in by_id, f"the call {completion_id} is lost"
        row = by_id[completion_id]
        assert row["response"].strip() == text.strip() and episode_id in (None, row["episode_id"]), (row, text)
    rewards = project.query("SELECT id, reward FROM served_episodes WHERE reward IS NOT NULL")
    assert {row["id"]: row["reward"] for row in rewards} == traffic.rewards, "a reward is lost or changed"

    truncated = {row["episode_id"] for row in stored if row["truncate_status"]}
    trained = [row for row in stored if row["uses"]]
    for row in trained:
        assert row["uses"] == 1 and row["id"] in traffic.calls, f"{row} trained twice, or reached no client"
        assert row["episode_id"] in traffic.rewards, f"{row} trained without a reward"
        expected = -1 if row["episode_id"] in truncated else traffic.rewards[row["episode_id"]]
        assert row["raw_reward"] == expected, f"{row} trained with the wrong reward"
    return {
        "acknowledged calls": len(traffic.calls),
        "acknowledged rewards": len(traffic.rewards),
        "calls stored but never answered": len(by_id.keys() - traffic.calls.keys()),
        "trained calls": len(trained),
        "steps": project.step(),
    }
