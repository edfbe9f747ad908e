"""The OpenAPI page. FastAPI's own loads Swagger UI from a CDN, and this one needs no network."""

from fastapi import APIRouter
from fastapi.responses import HTMLResponse
from fastapi.staticfiles import StaticFiles


def api_page(files_at: str) -> APIRouter:
    """The page at `/docs`, and the files of Swagger UI under the path `files_at`."""
    # The links are relative, so that they hold behind a proxy that adds a prefix.
    page = f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>The sril API</title>
<link rel="icon" href=".{files_at}/favicon.png">
<link rel="stylesheet" href=".{files_at}/swagger-ui.css">
<div id="api"></div>
<script src=".{files_at}/swagger-ui-bundle.js"></script>
<script>
SwaggerUIBundle({{
  url: "./openapi.json", dom_id: "#api", deepLinking: true, tryItOutEnabled: true,
  validatorUrl: null,
}})
</script>
</html>
"""
    router = APIRouter()
    router.get("/docs")(lambda: HTMLResponse(page))
    # Only this package's files are used: its code passes arguments that FastAPI warns of.
    router.mount(files_at, StaticFiles(packages=[("fastapi_offline", "static")]))
    return router
