"""The service and its messages, from openai.proto's descriptor.

Unlike generated code, a descriptor loads under every version of protobuf. The pool is private, so
that matrix's own classes can live in the same process.
"""

from pathlib import Path
from typing import Any, Final

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, struct_pb2
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection_pb2


def _load() -> Any:
    pool = descriptor_pool.DescriptorPool()
    # Reflection describes what this pool holds.
    for module in (struct_pb2, health_pb2, reflection_pb2):
        pool.AddSerializedFile(module.DESCRIPTOR.serialized_pb)
    compiled = Path(__file__).with_name("openai.binpb").read_bytes()
    for file in descriptor_pb2.FileDescriptorSet.FromString(compiled).file:
        pool.Add(file)
    return pool


POOL: Final = _load()
SERVICE: Final = POOL.FindServiceByName("matrix.app_server.llm.OpenaiService")


def classes_of(method: str) -> tuple[Any, Any]:
    """The classes of a method's request and response."""
    found = SERVICE.methods_by_name[method]
    make = message_factory.GetMessageClass
    return make(found.input_type), make(found.output_type)
