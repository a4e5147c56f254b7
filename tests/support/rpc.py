"""A gRPC client of a Stoker server."""

import grpc
import pytest

from stoker.api.grpc.messages import SERVICE, classes_of

STORY = [{"role": "user", "content": "Tell me a story."}]


class Rpc:
    def __init__(self, address, credentials=None, metadata=()):
        options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
        self.metadata = dict(metadata)
        self.channel = (
            grpc.secure_channel(address, credentials, options)
            if credentials
            else grpc.insecure_channel(address, options)
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.channel.close()

    def start(self, method, metadata=(), timeout=120, raw=None, **fields):
        """The call under way: a future, or for a streaming method an iterator."""
        request, response = classes_of(method)
        streams = SERVICE.methods_by_name[method].server_streaming
        bind = self.channel.unary_stream if streams else self.channel.unary_unary
        stub = bind(f"/{SERVICE.full_name}/{method}", response_deserializer=response.FromString)
        return (stub if streams else stub.future)(
            request(**fields).SerializeToString() if raw is None else raw,
            metadata=tuple((self.metadata | dict(metadata)).items()),
            timeout=timeout,
        )

    def call(self, method, metadata=(), **fields):
        call = self.start(method, metadata, **fields)
        return list(call) if method.startswith("Stream") else call.result()

    def refusal(self, method, metadata=(), **fields):
        with pytest.raises(grpc.RpcError) as raised:
            self.call(method, metadata, **fields)
        return raised.value
