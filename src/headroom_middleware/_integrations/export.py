"""Export, where there is no code of the operator's that could call `configure_opentelemetry`."""

import os


def otlp_is_asked_for() -> bool:
    """Left to its defaults, the SDK would keep calling a collector that may not be there."""
    exporters = (os.environ.get(f"OTEL_{signal}_EXPORTER", "") for signal in ("TRACES", "METRICS"))
    configured = any(name.startswith("OTEL_EXPORTER_OTLP_") and value for name, value in os.environ.items())
    return configured or any("otlp" in names for names in exporters)
