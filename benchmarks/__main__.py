"""Run every benchmark in turn, or those that are named."""

import argparse
import pkgutil
import subprocess
import sys
from pathlib import Path

FOLDER = Path(__file__).resolve().parent


def main():
    modules = pkgutil.iter_modules([str(FOLDER)])
    known = [module.name for module in modules if not module.ispkg and module.name[0] != "_"]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(known))
    failed = []
    for name in parser.parse_args().names or known:
        print(f"\n## {name}\n", flush=True)
        command = [sys.executable, "-m", f"benchmarks.{name}"]
        if subprocess.run(command, cwd=FOLDER.parent).returncode:
            failed.append(name)
    sys.exit(f"Did not finish: {', '.join(failed)}" if failed else 0)


main()
