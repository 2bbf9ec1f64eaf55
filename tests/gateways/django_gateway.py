"""A Django gateway in one file, with the middleware around each of Django's two applications."""

import asyncio
import os

import httpx
from django.conf import settings
from django.core.asgi import get_asgi_application
from django.core.handlers.asgi import ASGIRequest
from django.core.wsgi import get_wsgi_application
from django.http import StreamingHttpResponse
from django.urls import re_path

from headroom_middleware import HeadroomMiddleware, HeadroomWSGIMiddleware, configure_opentelemetry

settings.configure(
    ROOT_URLCONF=__name__, ALLOWED_HOSTS=["127.0.0.1"], MIDDLEWARE=["django.middleware.common.CommonMiddleware"]
)
configure_opentelemetry()
upstream = httpx.Client(base_url=os.environ["UPSTREAM_URL"], headers={"content-type": "application/json"}, timeout=60)


def forward(request):
    answer = upstream.send(upstream.build_request("POST", request.path, content=request.body), stream=True)
    chunks = answer.iter_raw()
    if isinstance(request, ASGIRequest):
        chunks = asynchronous(chunks)  # or Django would collect them all first
    return StreamingHttpResponse(chunks, status=answer.status_code, content_type=answer.headers["content-type"])


async def asynchronous(chunks):
    while chunk := await asyncio.to_thread(next, chunks, None):
        yield chunk


urlpatterns = [re_path("", forward)]
asgi = HeadroomMiddleware(get_asgi_application())
wsgi = HeadroomWSGIMiddleware(get_wsgi_application())
