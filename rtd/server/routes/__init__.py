"""The HTTP routes, one module for each subject.

To add a route, write its handler in the module of its subject, under `@route(...)`. That one declaration routes the
request, checks its token, parses its query and describes it in /openapi.json.
"""

from rtd.server.routes import plans, rows, sources, status, stream, tables

# Paths are tried in this order, so the busiest come first.
ROUTES = tuple(route for module in (rows, stream, tables, plans, sources, status) for route in module.route.declared)
