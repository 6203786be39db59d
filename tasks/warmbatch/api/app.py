"""The application: the routes behind the middleware, the page, and the OpenAPI document."""

from importlib.metadata import version
from importlib.resources import files
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPBearer
from starlette.exceptions import HTTPException
from starlette.responses import Response

from warmbatch.api.auth import ApiKeys
from warmbatch.api.context import Service
from warmbatch.api.errors import reply_to
from warmbatch.api.middleware import AuthMiddleware
from warmbatch.api.replies import SCHEMAS
from warmbatch.api.routes import batches, fleet, jobs, results, uploads
from warmbatch.api.routes import files as file_routes
from warmbatch.api.schemas import ErrorReply

_MEDIA_TYPES = {"html": "text/html", "js": "text/javascript", "css": "text/css", "svg": "image/svg+xml"}
_PAGE = files(__package__).joinpath("page")
_ASSETS = {file.name for file in _PAGE.iterdir() if file.name.endswith((".js", ".css", ".svg"))}

_public = APIRouter(include_in_schema=False)


def make_app(service: Service, keys: ApiKeys) -> FastAPI:
    app = FastAPI(
        title="warmbatch",
        version=version("warmbatch"),
        summary="OpenAI's Batch API in front of your own fleet.",
        docs_url=None,  # These two load their scripts from elsewhere.
        redoc_url=None,
        redirect_slashes=False,
        separate_input_output_schemas=False,
        generate_unique_id_function=lambda route: route.name,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        exception_handlers=dict.fromkeys((HTTPException, RequestValidationError), _explain),
    )
    app.state.service = service
    app.add_middleware(AuthMiddleware, keys=keys)
    errors: dict[int | str, dict[str, Any]] = {kind: {"model": ErrorReply} for kind in ("4XX", "5XX")}
    bearer = Depends(HTTPBearer(auto_error=False))  # This is for the document. The middleware checks the key.
    for routes in (file_routes, uploads, batches, jobs, results, fleet):
        app.include_router(routes.router, prefix="/v1", dependencies=[bearer], responses=errors)
    app.include_router(results.keyless_router)
    app.include_router(_public)
    app.openapi()["components"]["schemas"].update(SCHEMAS)
    return app


async def _explain(_: Request, error: Exception) -> Response:
    return reply_to(error)


@_public.get("/healthz")
@_public.get("/readyz")
async def _probe() -> Response:
    """Stay ready during an outage, so that clients hear of it as a 503 from this server."""
    return Response("ok\n", media_type="text/plain")


@_public.get("/")
async def _page(request: Request) -> Response:
    """Serve the status page, which holds no data. A browser shows it in spite of the 401, and it asks for the key."""
    return _asset("index.html", 200 if request.state.team else 401)


@_public.get("/page/{name}")
async def _page_asset(name: str) -> Response:
    if name not in _ASSETS:
        raise HTTPException(404)
    return _asset(name, 200)


def _asset(name: str, status: int) -> Response:
    content = _PAGE.joinpath(name).read_bytes()
    headers = {"WWW-Authenticate": "Bearer"} if status == 401 else {}
    return Response(content, status, headers, _MEDIA_TYPES[name.rpartition(".")[2]])
