"""The settings of one set of tasks or examples."""

from typing import Literal

from pydantic import Field

from rollbook.config.values import Component, Real, Source, Whole
from rollbook.experience import EXPERT
from rollbook.plugins import Options


class ExampleColumns(Options):
    prompt_key: str | None = Field(None, description="The prompt's column, if it has none of the usual names.")
    response_key: str | None = Field(None, description="For SFT, the column of the reply to learn.")


class Columns(ExampleColumns):
    answer_key: str | None = Field(None, description="The answer's column. `a.b` reaches into a column.")
    chosen_key: str | None = Field(None, description="For DPO, the column of the better reply.")
    rejected_key: str | None = Field(None, description="For DPO, the column of the worse reply.")


class TaskColumns(Columns):
    workflow_key: str | Literal[False] | None = Field(
        None, description="The column that names a row's workflow, even as code. Null: `workflow`, for built-in ones."
    )


class NamedSet(TaskColumns):
    name: str = Field(pattern=r"^[A-Za-z0-9_.-]{1,64}$")
    path: Source
    workflow: Component = None  # by default the explorer's
    reward: Component = None  # likewise


class TaskSet(NamedSet):
    weight: Real = Field(1.0, gt=0)


class Expert(ExampleColumns):
    path: Source = Field(description="Conversations to imitate.")
    warmup_steps: Whole = Field(0, description="The first steps, which are SFT alone.")
    groups_per_step: Whole = Field(0, description="Examples that join each later batch.")
    weight: Real = Field(1.0, ge=0, description="Of their SFT loss in those batches.")

    def as_set(self) -> TaskSet:
        return TaskSet(name=EXPERT, **self.model_dump(include={"path", *ExampleColumns.model_fields}))
