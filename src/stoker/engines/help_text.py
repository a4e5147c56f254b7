"""Ask an engine which flags it takes. vLLM needs over ten seconds to say, so the answer is kept."""

import contextlib
import os

from stoker.engines import environments, process
from stoker.engines.choice import Engine
from stoker.engines.environ import inherited
from stoker.engines.flags import Option, parse_help
from stoker.spec.progress import Progress
from stoker.spec.settings import Settings

_PATIENCE = 300


def options(engine: Engine, settings: Settings, progress: Progress) -> dict[str, Option] | None:
    """The engine's flags, or None if it would not list them."""
    program = engine.folder / "bin" / engine.kind
    # A user's own environment may be upgraded in place.
    state = [str(program), str(program.stat().st_mtime_ns), *engine.packages]
    name = environments.identity("help", engine.kind, state)
    kept = environments.root(settings) / ".help" / name
    if not kept.exists():
        with environments.locked(settings, name, progress):
            if not kept.exists():
                progress.report(f"Asking {engine.name} which flags it takes")
                argv = [str(program), "serve", "--help=all" if engine.kind == "vllm" else "--help"]
                env = inherited(os.environ) | {"COLUMNS": "200", "NO_COLOR": "1", "TERM": "dumb"}
                with contextlib.suppress(OSError):
                    done = process.run(argv, progress, env=env, timeout=_PATIENCE)
                    if done.code == 0 and "port" in parse_help(done.out):
                        kept.parent.mkdir(exist_ok=True)
                        kept.with_suffix(".part").write_text(done.out)
                        kept.with_suffix(".part").rename(kept)
    return parse_help(kept.read_text()) if kept.exists() else None
