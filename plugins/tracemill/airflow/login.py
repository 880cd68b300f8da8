"""Someone who opens one of our pages without being signed in goes through Airflow's login, and then back to it."""

from urllib.parse import quote, urlencode

from fastapi import Request, Response
from fastapi.exception_handlers import http_exception_handler
from fastapi.responses import RedirectResponse
from starlette.exceptions import HTTPException


async def through_the_login(request: Request, error: Exception) -> Response:
    """A script, or a page that renews itself, gets the error."""
    assert isinstance(error, HTTPException)
    is_signed_out = error.status_code == 401 or error.detail == "Invalid JWT token"  # as Airflow's own pages tell it
    if not (is_signed_out and request.method == "GET" and "text/html" in request.headers.get("Accept", "")):
        return await http_exception_handler(request, error)
    page = f"{quote(request.scope['path'])}?{urlencode(request.query_params)}"
    return RedirectResponse(f"{request.scope['app_root_path']}/api/v2/auth/login?{urlencode({'next': page})}")
