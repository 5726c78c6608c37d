"""The playground at /, the API reference at /docs, and the static files behind both."""

from importlib.resources import files
from pathlib import Path

from fastapi import APIRouter, Request
from fastapi.responses import FileResponse

router = APIRouter(include_in_schema=False)

METHODS = ["GET", "HEAD"]
FOLDER = Path(__file__).parents[1] / "playground"
SWAGGER_UI = Path(str(files("fastapi_offline"))) / "static"
_ASSETS = [
    *(file for file in FOLDER.iterdir() if file.suffix in (".css", ".js", ".svg")),
    SWAGGER_UI / "swagger-ui-bundle.js",
    SWAGGER_UI / "swagger-ui.css",
]
FILES = {
    "/": FOLDER / "index.html",
    "/docs": FOLDER / "reference.html",
    **{f"/playground/{file.name}": file for file in _ASSETS},
}
"""Each file has a route of its own, so no part of a URL ever reaches the file system."""

_OWN_FILES_ONLY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
)
POLICY = (
    *_OWN_FILES_ONLY,
    "img-src 'self'",
    # The browser then refuses to parse any string as HTML.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
REFERENCE_POLICY = (*_OWN_FILES_ONLY, "img-src 'self' data:")
"""Swagger UI has icons in its style sheet, and makes HTML from the schema's descriptions."""


async def static_file(request: Request) -> FileResponse:
    path = request.scope["route"].path
    headers = {
        "Content-Security-Policy": "; ".join(REFERENCE_POLICY if path == "/docs" else POLICY),
        "X-Content-Type-Options": "nosniff",
        "Cache-Control": "no-cache",
    }
    return FileResponse(FILES[path], headers=headers)


for path in FILES:
    router.add_api_route(path, static_file, methods=METHODS)
