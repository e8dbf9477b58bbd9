"""Unknown query parameters are refused: `DELETE ...?layer=9` must not remove another layer."""

from fastapi import Request

from manifold.schemas import checks
from manifold.schemas.errors import InvalidInput


async def refuse_unknown_parameters(request: Request) -> None:
    if not request.query_params:
        return
    known: list[str] = []
    for parameter in request.scope["route"].dependant.query_params:
        grouped = getattr(parameter.field_info.annotation, "model_fields", None)
        known += grouped or [parameter.alias]
    for name in request.query_params:
        if name not in known:
            raise InvalidInput(
                f"This route has no parameter {checks.quoted(name)}. "
                f"It takes {', '.join(known) or 'none'}."
            )
