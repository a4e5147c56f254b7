"""Compile the gRPC service's .proto into the descriptor that the server loads.

python scripts/descriptor.py [OUTPUT]
"""

import sys
from importlib.resources import files
from pathlib import Path

from grpc_tools import protoc

SOURCES = Path(__file__).resolve().parents[1] / "src"
PROTO = SOURCES / "stoker/api/grpc/openai.proto"

if __name__ == "__main__":
    output = sys.argv[1] if len(sys.argv) > 1 else PROTO.with_suffix(".binpb")
    folders = [f"-I{SOURCES}", f"-I{files('grpc_tools') / '_proto'}"]
    sys.exit(protoc.main(["protoc", *folders, f"--descriptor_set_out={output}", str(PROTO)]))
