"""Read back all that a harness gateway has emitted."""


def metrics(app):
    """Each metric's unit and the labels of its series, by name."""
    (resource,) = app._metrics.get_metrics_data().resource_metrics
    return {
        metric.name: (metric.unit, [dict(point.attributes) for point in metric.data.data_points])
        for scope in resource.scope_metrics
        for metric in scope.metrics
    }
