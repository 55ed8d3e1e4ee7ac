"""ZMQ over TCP: CURVE encryption and mutual authentication, with both key pairs derived from the API key."""

import functools
import hashlib
import hmac
import os

import zmq
from zmq.utils import z85

from inference_server.transport.sockets import LoopSocket

API_KEY_VARIABLE = "MEGATRON_RL_API_KEY"


def api_key_from_environment() -> str | None:
    return os.environ.get(API_KEY_VARIABLE) or None


def present_key(socket: zmq.Socket[bytes], api_key: str) -> None:
    """Call before `connect`."""
    socket.curve_serverkey = _key_pair(api_key, "server")[0]
    socket.curve_publickey, socket.curve_secretkey = _key_pair(api_key, "client")


def demand_key(socket: zmq.Socket[bytes], api_key: str) -> LoopSocket:
    """Guards the addresses that `socket` binds from now on. Returns the socket that judges the peers."""
    allowed = z85.decode(_key_pair(api_key, "client")[0])

    def judge(request: list[bytes]) -> None:  # the frames are those of ZAP, ZeroMQ's RFC 27
        version, request_id, *_, client_key = request
        status = b"200" if hmac.compare_digest(client_key, allowed) else b"400"
        gate.send(version, request_id, status, b"", b"", b"")

    gate = LoopSocket(socket.context.socket(zmq.REP), judge)
    gate.socket.bind("inproc://zeromq.zap.01")
    socket.curve_secretkey = _key_pair(api_key, "server")[1]
    socket.curve_server = True
    return gate


@functools.cache
def _key_pair(api_key: str, role: str) -> tuple[bytes, bytes]:
    # A slow derivation, since a recorded handshake lets its holder try guesses offline.
    secret = z85.encode(hashlib.pbkdf2_hmac("sha256", api_key.encode(), f"megatron-rl {role}".encode(), 200_000))
    return zmq.curve_public(secret), secret
