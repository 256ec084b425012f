"""The parameters that several admin routes have."""

from typing import Annotated

from fastapi import Path, Query

from app.admin.models import Models
from app.admin.rollout import Rollout
from app.config import NAME_PATTERN
from app.http.inputs import inject

ModelsDep = Annotated[Models, inject(Models)]
RolloutDep = Annotated[Rollout, inject(Rollout)]
PathName = Annotated[str, Path(pattern=NAME_PATTERN)]
EtagQuery = Annotated[
    str | None, Query(description="The `etag` from the listing. If it is no longer that, the answer is 409.")
]
