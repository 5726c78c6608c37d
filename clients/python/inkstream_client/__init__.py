"""The Python client for an Inkstream server.

`calls`, `chat`, `events` and `retries` hold the logic and do no I/O. `blocking` and `asynchronous`
only move bytes and wait.
"""

from inkstream_client.asynchronous import AsyncClient, AsyncStream
from inkstream_client.blocking import Client, Stream
from inkstream_client.chat import ChatChunk, ChatUsage, FunctionCall, Reply, ScoredToken, ToolCall
from inkstream_client.errors import (
    AccessError,
    InkstreamError,
    InvalidRequestError,
    NetworkError,
    QueueFullError,
    ServerError,
    StreamCutError,
    TimedOutError,
    UnavailableError,
)
from inkstream_client.options import ChatOptions, EmbedOptions, GenerateOptions
from inkstream_client.results import Alternative, Completion, Info, Limits, ModelEntry, Token, Usage

__all__ = [
    "AccessError",
    "Alternative",
    "AsyncClient",
    "AsyncStream",
    "ChatChunk",
    "ChatOptions",
    "ChatUsage",
    "Client",
    "Completion",
    "EmbedOptions",
    "FunctionCall",
    "GenerateOptions",
    "Info",
    "InkstreamError",
    "InvalidRequestError",
    "Limits",
    "ModelEntry",
    "NetworkError",
    "QueueFullError",
    "Reply",
    "ScoredToken",
    "ServerError",
    "Stream",
    "StreamCutError",
    "TimedOutError",
    "Token",
    "ToolCall",
    "UnavailableError",
    "Usage",
]
