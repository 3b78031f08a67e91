"""Python loads this as a daemon starts, if this folder is on its path. It switches off the watch on the catalog."""

from rtd.sources.postgres import definition

definition.advance = lambda old, *_, **__: old
