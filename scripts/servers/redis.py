"""Redis, keeping nothing on disk."""

from .process import HOST, Process, program

SERVER = Process("redis", "server", 6380)  # a system's own server may hold 6379
PROCESSES = (SERVER,)


def start() -> None:
    server = program("redis-server", "redis-server")
    SERVER.start([server, "--bind", HOST, "--port", str(SERVER.port), "--save", ""])
