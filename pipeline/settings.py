"""The base class of every section of a job file."""

from typing import Any

from pydantic import BaseModel, ConfigDict, model_validator

from pipeline.errors import format_suggestion


class Settings(BaseModel):
    """Frozen settings that reject an unknown key and suggest the closest one. Field names are hashed into keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @classmethod
    def list_job_keys(cls) -> list[str]:
        """Return the keys that a job file may have in this section."""
        return list(cls.model_fields)

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, values: Any) -> Any:
        for name in values if isinstance(values, dict) else ():
            if name not in cls.model_fields:
                keys = cls.list_job_keys()
                hint = format_suggestion(str(name), keys) or f" The keys are {', '.join(keys)}."
                raise ValueError(f"unknown key '{name}'.{hint}")
        return values
