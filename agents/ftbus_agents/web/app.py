"""The routes. Only the login page and the static files are served without a token."""

from collections.abc import Awaitable, Callable

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.gzip import GZipMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

import ftbus
from ftbus_agents.console.report.page import STYLE as REPORT_STYLE
from ftbus_agents.web import api, pages
from ftbus_agents.web.access import CHALLENGE, BrowserDefences, has_token
from ftbus_agents.web.listener import Listener
from ftbus_agents.web.live import LiveFleet
from ftbus_agents.web.rendering import Renderer
from ftbus_agents.web.settings import WebSettings
from ftbus_agents.web.webhook import AlertWebhook

Endpoint = Callable[[Request], Awaitable[Response]]


def create_app(
    settings: WebSettings, live: LiveFleet, webhook: AlertWebhook | None, listener: Listener
) -> ASGIApp:
    renderer = Renderer(live)

    def admits(request: Request, token: str) -> bool:
        if is_admitted := has_token(request.headers, token):
            listener.trust(request.scope["client"], request.scope["server"])
        return is_admitted

    def needing(token: str, endpoint: Endpoint) -> Endpoint:
        async def guarded(request: Request) -> Response:
            if not admits(request, token):
                raise HTTPException(401, "give the header `Authorization: Bearer TOKEN`", CHALLENGE)
            return await endpoint(request)

        return guarded

    async def login(request: Request) -> Response:
        return HTMLResponse(renderer.shell)

    async def report_style(request: Request) -> Response:
        return Response(REPORT_STYLE, media_type="text/css")

    async def page(request: Request) -> Response:
        if not admits(request, settings.token):
            # A browser that follows a link sends no token. This page's script asks again with it.
            return HTMLResponse(renderer.shell, 401, CHALLENGE)
        path = "/" + request.path_params["path"]
        shown = await renderer.render(pages.PAGES.get(path, pages.missing), request.query_params)
        if request.headers.get("if-none-match") == shown.etag:
            return Response(status_code=304, headers={"ETag": shown.etag})
        return HTMLResponse(shown.html, shown.status, {"ETag": shown.etag})

    async def read(request: Request) -> Response:
        if (answer := api.ANSWERS.get(request.path_params["name"])) is None:
            raise HTTPException(404, f"the API has {', '.join(api.ANSWERS)}")
        return await answer(live, request)

    async def no_webhook(request: Request) -> Response:
        raise HTTPException(404, "the webhook is off; see --alertmanager-token-file")

    alerts: Endpoint = no_webhook
    if webhook and settings.alert_token:
        alerts = needing(settings.alert_token, webhook.receive)
    app = Starlette(
        routes=[
            Route("/static/report.css", report_style),
            Mount("/static", StaticFiles(packages=[(__package__, "static")])),
            Route("/login", login),
            Route("/api/alertmanager", alerts, methods=["POST"]),
            Route("/api/{name:path}", needing(settings.token, read)),
            Route("/{path:path}", page),
        ],
        exception_handlers={HTTPException: _error, ftbus.BusError: _error},
    )
    hosts = (settings.listen.host, *settings.allowed_hosts)
    return BrowserDefences(GZipMiddleware(app, minimum_size=2**15, compresslevel=1), hosts)


def _error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)
    status = 400 if isinstance(error, ftbus.InvalidInput) else 503
    return JSONResponse({"error": str(error)}, status)
