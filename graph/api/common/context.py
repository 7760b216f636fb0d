"""Makes a request's context from what the middleware has learned of it."""

from starlette.requests import HTTPConnection

from graph.runtime.context import Context, ServerRuntime


def request_context(connection: HTTPConnection, *, admitted: bool = False) -> Context:
    """With `admitted`, no overload refuses the request."""
    runtime: ServerRuntime = connection.app.state.runtime
    scope, trace = connection.scope, connection.headers.get("traceparent")
    return runtime.context(
        id=scope.get("request_id"),
        key=scope.get("api_key"),
        deadline=scope.get("deadline"),
        trace=trace,
        admitted=admitted,
    )
