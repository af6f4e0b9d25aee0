"""The settings of `rollbook run` itself: how many processes it starts, and where."""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from rollbook.config.values import Count, Real
from rollbook.plugins import Options


class Resources(Options):
    cpus: Real = Field(1.0, ge=0, description="Cores that Ray reserves for each, and its number of threads there.")
    gpus: Real = Field(0.0, ge=0, description="GPUs that each gets. Ray takes fractions. Local ranks always use one.")

    @model_validator(mode="after")
    def _gpus_are_whole(self) -> Self:
        if any(count > 1 and count % 1 for count in (self.cpus, self.gpus)):
            raise ValueError("cpus and gpus must be whole numbers, or less than 1.")
        return self


class Launcher(Options):
    name: Literal["local", "ray"] = Field("local", description="Processes on this machine, or Ray actors.")
    address: str | None = Field(None, min_length=1, description="A running Ray cluster's, or auto. Null: start one.")
    explorers: Count = Field(1, le=4096, description="Explorers, each with an engine.")
    ranks: Count = Field(1, le=4096, description="Processes that the trainer is sharded over.")
    explorer: Resources = Resources()
    trainer: Resources = Resources()
    judge: Resources = Resources()

    @model_validator(mode="before")
    @classmethod
    def _name_alone(cls, given: Any) -> Any:
        given = {"name": given} if isinstance(given, str) else given
        named = isinstance(given, dict) and isinstance(given.get("name"), str)
        return given | {"name": given["name"].lower()} if named else given

    @model_validator(mode="after")
    def _settings_apply(self) -> Self:
        if self.name == "local" and (self.address or self.judge != Resources()):
            raise ValueError("address and judge need `name: ray`.")
        if self.name == "local" and (self.explorer.gpus % 1 or self.trainer.gpus % 1):
            raise ValueError("without Ray, gpus must be whole numbers. With 0, the sides share what this machine has.")
        if self.trainer.gpus > 1:
            raise ValueError("trainer.gpus is for each rank, which uses one at most. Raise `ranks` instead.")
        return self
