"""The HTTP API. It does not depend on Ray and holds no model."""

import json
from base64 import b64encode
from importlib.metadata import version
from importlib.resources import files
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, HTTPException, Request, Response
from fastapi.responses import JSONResponse
from fastapi.security import HTTPBearer
from jinja2 import Environment
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import ClientDisconnect

from stedit.errors import InputError, RunError
from stedit.serving import forms
from stedit.serving.admission import AdmissionController
from stedit.serving.jobs import EditJob, EditResult, ModelUnavailableError, Replicas
from stedit.serving.metrics import MetricsMiddleware, ServerMetrics
from stedit.serving.model_selection import ServedModel
from stedit.serving.model_watcher import ModelWatcher

_MAX_HEADER_BYTES = 3000
_PAGE_DIRECTORY = files("stedit.serving") / "page"
_PAGE_FILES = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src blob: data:; frame-ancestors 'none'",
    "Cache-Control": "no-cache",
}
_ERROR_RESPONSES: dict[int | str, dict[str, Any]] = {
    400: {"description": "The input is invalid. The response's `detail` gives the reason."},
    401: {"description": "The token is missing or wrong."},
    403: {"description": "The server has no token, and the request is from another site."},
    408: {"description": "The upload stalled."},
    411: {"description": "The Content-Length header is missing."},
    413: {"description": "The request body is too large."},
    429: {"description": "The queue is full. Try again after `Retry-After` seconds."},
    503: {"description": "No replica has a model."},
}


def create_api(
    watcher: ModelWatcher, replicas: Replicas, admission: AdmissionController
) -> FastAPI:
    """Return the FastAPI application, which forwards jobs to `replicas`."""
    # The docs pages that FastAPI offers load their scripts from other hosts.
    api = FastAPI(
        title="stedit",
        version=version("stedit"),
        docs_url=None,
        redoc_url=None,
        dependencies=[Depends(admission.check_origin)],
    )
    bearer = HTTPBearer(auto_error=False, description="Required if the server has a token.")
    authenticated = APIRouter(dependencies=[Depends(bearer), Depends(admission.check_token)])
    metrics = ServerMetrics(lambda: admission.in_flight_count)
    api.add_middleware(MetricsMiddleware, metrics=metrics)
    for error_type, status in ((InputError, 400), (ClientDisconnect, 400), (RunError, 503)):
        api.add_exception_handler(error_type, _create_error_handler(status))

    def get_current_model() -> ServedModel:
        if watcher.current is None:
            raise RunError("; ".join(watcher.problems) or "no model has loaded yet")
        return watcher.current

    async def edit_with_fallback(job: EditJob) -> EditResult:
        """Run `job`. If a replica cannot load the model, reselect the model and retry once."""
        served = get_current_model()
        try:
            return await replicas.edit_image(served, job)
        except ModelUnavailableError as error:
            await watcher.replace_failed_model(served, str(error))
        try:
            return await replicas.edit_image(get_current_model(), job)
        except ModelUnavailableError as error:
            raise RunError(f"the model failed to load: {error}") from None

    # Each `name` determines the route's operationId in openapi.json.
    @authenticated.post(
        "/v1/edit",
        name="edit",
        openapi_extra=forms.EDIT_FORM,
        response_class=Response,
        responses={200: {"content": {"image/png": {}, "application/json": {}}}, **_ERROR_RESPONSES},
    )
    async def edit_image(request: Request) -> Response:
        """Return the image with text replaced, erased or inserted. Pass one of box, polygon, mask
        and find, and repeat it with text for several edits. The header X-Stedit-Model names the
        model, and X-Stedit-Edits reports on each edit. With Accept: application/json, the response
        is {image, model, edits}, with the image in base64."""
        with admission.admit_request(request) as upload:
            job = await forms.parse_edit_form(upload)
            result = await edit_with_fallback(job)
        metrics.batch_size.observe(result.batch_size)
        if request.headers.get("accept", "").startswith("application/json"):
            image = b64encode(result.image_bytes).decode()
            return JSONResponse({"image": image, "model": result.model, "edits": result.edits})
        headers = {"X-Stedit-Model": json.dumps(result.model)[1:-1]}
        reports = json.dumps(result.edits)
        if len(reports) <= _MAX_HEADER_BYTES:
            headers["X-Stedit-Edits"] = reports.replace("\x7f", "\\u007f")
        return Response(result.image_bytes, headers=headers, media_type=f"image/{job.suffix}")

    @authenticated.post(
        "/v1/words", name="words", openapi_extra=forms.WORDS_FORM, responses=_ERROR_RESPONSES
    )
    async def detect_words(request: Request) -> dict[str, Any]:
        """Return the words that are detected in an image, as {words: [{text, polygon}]}."""
        with admission.admit_request(request) as upload:
            image, script = await forms.parse_words_form(upload)
            detected_words = await replicas.detect_words(image, script)
        return {"words": detected_words}

    @authenticated.get("/v1/model", name="model")
    async def get_model() -> dict[str, Any]:
        """Return the active model, its settings, and the errors of any higher-priority models."""
        served = get_current_model()
        card = served.card.model_dump(mode="json", exclude={"files"})
        return {
            "name": served.name,
            "digest": served.card.digest,
            "problems": watcher.problems,
            **card,
        }

    @authenticated.get("/metrics", name="prometheus", response_class=Response)
    async def get_metrics() -> Response:
        """Return the metrics in Prometheus format."""
        metrics.replicas.set(await replicas.count_replicas())
        metrics.swaps.set(watcher.swap_count)
        metrics.problems.set(len(watcher.problems))
        metrics.model.info({"name": watcher.current.name if watcher.current else ""})
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @api.get("/healthz", name="health")
    async def check_health() -> dict[str, str]:
        """Return 200 if a replica has loaded a model, else 503. No token is required."""
        if watcher.current is None or not await replicas.count_replicas():
            raise HTTPException(503, "no replica has a model")
        return {"status": "ok"}

    async def get_page_file(request: Request) -> Response:
        name, media_type = _PAGE_FILES[request.scope["route"].path]
        content = (_PAGE_DIRECTORY / name).read_bytes()
        return Response(content, headers=_PAGE_HEADERS, media_type=media_type)

    @api.get("/docs", include_in_schema=False)
    async def render_docs() -> Response:
        source = (_PAGE_DIRECTORY / "docs.html").read_text("utf-8")
        html = Environment(autoescape=True).from_string(source).render(api.openapi())
        return Response(html, headers=_PAGE_HEADERS, media_type="text/html")

    for path in _PAGE_FILES:
        api.get(path, include_in_schema=False)(get_page_file)
    api.include_router(authenticated)
    return api


def _create_error_handler(status_code: int) -> Any:
    def handle_error(request: Request, error: Exception) -> Response:
        return JSONResponse({"detail": str(error).encode(errors="replace").decode()}, status_code)

    return handle_error
