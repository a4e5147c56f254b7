"""Run by path, so that nothing else of Stoker is loaded."""

import importlib
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent))
importlib.import_module("keeper.main").main()
