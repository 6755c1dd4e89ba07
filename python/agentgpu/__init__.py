"""Runs LLM agents whose control decisions are made and recorded by a local daemon."""

from agentgpu._native import Batch, Decision
from agentgpu.agent import Agent
from agentgpu.attachments import File, Image
from agentgpu.chat import Chat
from agentgpu.client import Client
from agentgpu.errors import (
    ChangedFlowError,
    ClosedError,
    DeniedError,
    Error,
    FullError,
    HandedOverError,
    InvalidError,
    ModelError,
    NoDaemonError,
    RunError,
    StepError,
    StepTimeoutError,
    StoreError,
    ToolError,
    TryAgainError,
    UnknownOutcomeError,
    VersionError,
)
from agentgpu.flows import Flow, flow, receive, signal, sleep, step
from agentgpu.limits import Balance, Budget, Limits, Rate
from agentgpu.messages import (
    Message,
    Model,
    Outcome,
    Prompt,
    Reply,
    Request,
    Stop,
    ToolCall,
    ToolResult,
    ToolSchema,
    UserMessage,
)
from agentgpu.result import Ending, Result, Usage
from agentgpu.run import Run
from agentgpu.run_info import RunInfo
from agentgpu.runtime import Runtime, Stranded
from agentgpu.steps import Approval, Approver, Retry, Step, TextDelta
from agentgpu.store import MemoryStore, SqliteStore, Store
from agentgpu.stored_run import StoredRun
from agentgpu.tools import Context, Tool, tool
from agentgpu.trimming import trim
from agentgpu.worker import Work, Worker

__all__ = [
    "Agent",
    "Approval",
    "Approver",
    "Balance",
    "Batch",
    "Budget",
    "ChangedFlowError",
    "Chat",
    "Client",
    "ClosedError",
    "Context",
    "Decision",
    "DeniedError",
    "Ending",
    "Error",
    "File",
    "Flow",
    "FullError",
    "HandedOverError",
    "Image",
    "InvalidError",
    "Limits",
    "MemoryStore",
    "Message",
    "Model",
    "ModelError",
    "NoDaemonError",
    "Outcome",
    "Prompt",
    "Rate",
    "Reply",
    "Request",
    "Result",
    "Retry",
    "Run",
    "RunError",
    "RunInfo",
    "Runtime",
    "SqliteStore",
    "Step",
    "StepError",
    "StepTimeoutError",
    "Stop",
    "Store",
    "StoreError",
    "StoredRun",
    "Stranded",
    "TextDelta",
    "Tool",
    "ToolCall",
    "ToolError",
    "ToolResult",
    "ToolSchema",
    "TryAgainError",
    "UnknownOutcomeError",
    "Usage",
    "UserMessage",
    "VersionError",
    "Work",
    "Worker",
    "flow",
    "receive",
    "signal",
    "sleep",
    "step",
    "tool",
    "trim",
]
