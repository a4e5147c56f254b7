"""Run the fake engine directly: `python tests/support/fake_engine --port 0 --knobs '{}'`."""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[3]))

from msgspec import json

from tests.support.fake_engine.knobs import Knobs
from tests.support.fake_engine.server import listen, serve
from tests.support.fake_engine.vllm_cli import start_up

parser = argparse.ArgumentParser()
parser.add_argument("--host", default="127.0.0.1")
parser.add_argument("--port", type=int, default=0)
parser.add_argument("--uds")
parser.add_argument("--knobs", default="{}")
options = parser.parse_args()
knobs = json.decode(options.knobs, type=Knobs)
start_up(knobs)
serve(knobs, *listen(options.uds, options.host, options.port))
