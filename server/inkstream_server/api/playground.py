"""GET /, and the static files behind that page."""

from pathlib import Path

from fastapi import APIRouter, Request
from fastapi.responses import FileResponse

router = APIRouter(include_in_schema=False)

METHODS = ["GET", "HEAD"]
FOLDER = Path(__file__).parents[1] / "playground"
FILES = {"/": FOLDER / "index.html"} | {
    f"/playground/{file.name}": file
    for file in FOLDER.iterdir()
    if file.suffix in (".css", ".js", ".svg")
}
"""Each file has a route of its own, so no part of a URL ever reaches the file system."""

POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self'",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # The browser then refuses to parse any string as HTML.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
HEADERS = {
    "Content-Security-Policy": "; ".join(POLICY),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


async def static_file(request: Request) -> FileResponse:
    return FileResponse(FILES[request.scope["route"].path], headers=HEADERS)


for path in FILES:
    router.add_api_route(path, static_file, methods=METHODS)
