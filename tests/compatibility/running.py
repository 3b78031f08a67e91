"""Runs the programs in programs/, and the `rtd` command, on a release or on today's code."""

import subprocess
import sys
from pathlib import Path

from tests.support.daemon import RTD, clean_environment

PROGRAMS = Path(__file__).with_name("programs")


class Today:
    """The checkout, in the shape of a `Release`."""

    python = sys.executable
    rtd = RTD

    def environment(self, variables):
        return variables


TODAY = Today()


def run(version, *command, cwd=None, stdin=""):
    """What a command prints in the version's environment. It must succeed."""
    environment = version.environment(clean_environment())
    ran = subprocess.run(command, cwd=cwd, env=environment, input=stdin, capture_output=True, text=True, timeout=300)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    return ran.stdout


def run_program(version, name, *arguments, cwd):
    return run(version, version.python, PROGRAMS / name, *arguments, cwd=cwd)


def kafka_source(name, cluster):
    """The settings of a source that reads the topic `name` into the table `name`."""
    return f"""
[sources.{name}]
type = "kafka"
servers = "{cluster.servers}"
format = "json"
topics = {{ {name} = "{name}" }}
"""
