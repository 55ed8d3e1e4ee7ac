"""Tokens from a model: the engine, its ZMQ transport and the OpenAI-style HTTP server."""

from inference_server.generation import EngineUnavailable, Generation, InferenceError, InvalidRequest, SamplingParams
from inference_server.transport.client import InferenceClient

__all__ = ["EngineUnavailable", "Generation", "InferenceClient", "InferenceError", "InvalidRequest", "SamplingParams"]
