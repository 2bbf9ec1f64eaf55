"""Run the demo's three trials and print the report."""

import argparse
import os
import time

from opentelemetry.metrics import NoOpMeterProvider
from opentelemetry.trace import NoOpTracerProvider

from headroom_middleware import configure_opentelemetry

from ..core import checked_settings
from ..terminal import open_console
from .gateways import Settings, fastapi_gateway, flask_gateway
from .report import report
from .traffic import scenarios
from .trial import run_trial

_WIDTH = 80
_ENDPOINT_VARIABLES = [f"OTEL_EXPORTER_OTLP_{signal}ENDPOINT" for signal in ("", "TRACES_", "METRICS_")]


def run(arguments: argparse.Namespace) -> int:
    checked_settings({})
    console = open_console(_WIDTH)
    exporting = any(os.environ.get(name) for name in _ENDPOINT_VARIABLES)
    if exporting:
        os.environ.setdefault("OTEL_SERVICE_NAME", "headroom-demo")
        configure_opentelemetry()

    framework, gateway = ("Flask", flask_gateway) if arguments.wsgi else ("FastAPI", fastapi_gateway)
    traffic = scenarios(start=int(time.time()))
    console.print(
        f"Sending {sum(len(scenario.requests) for scenario in traffic)} made-up requests through a {framework} "
        "gateway to an emulated provider, on loopback and with a simulated clock. Every figure is modelled "
        "from the providers' published cache rules and list prices."
    )
    # Only the default settings are exported, so that each request appears in the traces once.
    unexported = {"tracer_provider": NoOpTracerProvider(), "meter_provider": NoOpMeterProvider()}
    arms: dict[str, Settings] = {
        "Without the middleware": None,
        "With fixed placement": {"placement": "fixed", **unexported},
        "With the default settings": {},
    }
    trials = []
    for title, settings in arms.items():
        with console.status(title):
            trials.append(run_trial(gateway, settings, traffic))

    console.print(report(*trials))
    console.print(
        "\nThe traces and metrics of the default settings are being exported over OTLP."
        if exporting
        else "\nSet OTEL_EXPORTER_OTLP_ENDPOINT to see each request as a trace."
    )
    return 0
