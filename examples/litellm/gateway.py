"""The LiteLLM proxy with the middleware added. config.yaml names the variables that it needs.

uvicorn examples.litellm.gateway:app
"""

import os
from pathlib import Path

import yaml

from headroom_middleware import HeadroomMiddleware, configure_opentelemetry

# LiteLLM reads some of these as it is imported. With them it uses its bundled data and calls only the providers.
os.environ.setdefault("LITELLM_LOCAL_MODEL_COST_MAP", "true")
os.environ.setdefault("LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS", "true")
os.environ.setdefault("LITELLM_TELEMETRY_DISABLED", "true")
os.environ.setdefault("CONFIG_FILE_PATH", str(Path(__file__).with_name("config.yaml")))

from litellm.proxy.proxy_server import app

if any(os.environ.get(f"OTEL_EXPORTER_OTLP_{name}") for name in ("ENDPOINT", "TRACES_ENDPOINT", "METRICS_ENDPOINT")):
    configure_opentelemetry()

# Clients ask for "assistant". Only the name behind it says whether to add markers or a cache key.
models = yaml.safe_load(Path(os.environ["CONFIG_FILE_PATH"]).read_text())["model_list"]
aliases = {model["model_name"]: model["litellm_params"]["model"] for model in models}

app.add_middleware(HeadroomMiddleware, model_aliases=aliases)
