"""The HTTP routes, one module for each subject.

To add a route, write its handler in the module of its subject, under `@route(...)`. That one declaration routes the
request, applies its rule of access, parses its query and describes it in /openapi.json.
"""

from rtd.server.routes import iceberg, jobs, plans, rows, sources, sql, status, stream, tables, tags

# Paths are tried in this order, so the busiest come first.
_MODULES = (rows, stream, sql, tables, jobs, tags, plans, sources, status)
ROUTES = tuple(route for module in _MODULES for route in module.route.declared)
ICEBERG_ROUTES = (*iceberg.route.declared, *iceberg.refused.declared)
