"""Measure a distillation run's reverse KL per token from its teacher, on each evaluation's stored responses.

Truncated responses count too, so the estimate does not depend on which responses were trained on.
"""

import argparse
from collections import defaultdict

import numpy as np
import torch

from rollbook.buffer import read
from rollbook.config.schema import ModelConfig
from rollbook.experience import Experience
from rollbook.launcher import run_dir
from rollbook.policy import LanguagePolicyConfig
from rollbook.policy.base import Policy


def held_out_records(run: str) -> dict[int | None, list[Experience]]:
    by_version = defaultdict(list)
    with run_dir.open_readonly(run) as storage:
        for page in read.pages(storage):
            for record in (record for stored in page if stored.evaluation for record in stored.generated):
                by_version[record.policy_version] += [record] if record.action_mask.any() else []
    return by_version


@torch.no_grad()
def reverse_kl(teacher: Policy, records: list[Experience]) -> tuple[float, float]:
    """Return the estimate and its standard error, with responses as the independent units."""
    sums, lengths = [], []
    for positions in teacher.micro_batches(records, 2048):
        micro_batch = [records[position] for position in positions]
        sampled = [record.logprobs[record.action_mask] for record in micro_batch]
        scored = teacher.score(micro_batch).logprobs.split(list(map(len, sampled)))
        sums += [
            float(student_logprobs.sum() - teacher_logprobs.sum())
            for student_logprobs, teacher_logprobs in zip(sampled, scored, strict=True)
        ]
        lengths += map(len, sampled)
    mean = sum(sums) / sum(lengths)
    residuals = np.array(sums) - mean * np.array(lengths)
    return mean, float(residuals.std(ddof=1) * len(sums) ** 0.5 / sum(lengths))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="the run's folder")
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    options = parser.parse_args()
    teacher = LanguagePolicyConfig().load(ModelConfig(path=options.teacher), torch.device("cpu"))
    for version, records in held_out_records(options.run).items():
        mean, error = reverse_kl(teacher, records)
        print(f"version {version}: {mean:.3f} nats per token (standard error {error:.3f})", flush=True)


if __name__ == "__main__":
    main()
