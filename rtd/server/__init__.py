"""The daemon's outside: HTTP, access control, metrics and systemd.

`daemon` starts and stops everything. A request arrives at `listener`, and `app` hands it to its handler in `routes`.
A handler reads the body through `bodies`, calls the engine, and answers through `replies` or `row_replies`.
`routes.iceberg` is Iceberg's REST catalog, whose failures `iceberg_errors` words.
"""

from rtd.server.config import Config, load_config
from rtd.server.daemon import run

__all__ = ["Config", "load_config", "run"]
