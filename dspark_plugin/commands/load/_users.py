"""Putting a steady load of streaming users on servers.

The engines' own generators differ from each other, take seconds to import for each run, and count the time in which
the load rises and drains. Nor can they run on a server's own clock, which is what lets arms be interleaved.
"""

import asyncio
import json
import uuid
from collections.abc import Sequence
from typing import Any

import aiohttp

from dspark_plugin.commands.load._crowd import Answer, Crowd, Turn
from dspark_plugin.commands.load._priced import PricedServer
from dspark_plugin.commands.load._traffic import Cell, Question, Traffic
from dspark_plugin.support import EngineError
from dspark_plugin.support.servers import EngineServer

_SILENT_SECONDS = 1800
_SETTLE_SECONDS, _SLICE_SECONDS = 0.2, 0.25


def take_turns(
    servers: Sequence[EngineServer], traffic: Traffic, cell: Cell, numbers: range
) -> list[Turn | EngineError]:
    """Ask each server these questions. Others, which are not returned, keep the load up before and after."""
    crowds = {server: Crowd(traffic, cell, numbers, server.now) for server in servers}
    if priced := [server.serve(crowds[server]) for server in servers if isinstance(server, PricedServer)]:
        return priced
    return asyncio.run(_interleave([_Users(server, crowd) for server, crowd in crowds.items()]))


def take_turn(server: EngineServer, traffic: Traffic, cell: Cell, numbers: range) -> Turn:
    if isinstance(turn := take_turns([server], traffic, cell, numbers)[0], EngineError):
        raise turn
    return turn


def take_steps(server: EngineServer, traffic: Traffic, cell: Cell, steps: int) -> None:
    """Keep up this load until the plugin has counted so many decode steps."""

    def counted() -> int:
        with server.awake():
            return server.counters()["dspark_steps_total"]

    wanted = counted() + steps
    for first in range(0, steps * cell.concurrency, cell.concurrency):
        take_turn(server, traffic, cell, range(first, first + cell.concurrency))
        if counted() >= wanted:
            return


async def _interleave(crowds: list["_Users"]) -> list[Turn | EngineError]:
    """A shared machine's speed can halve within seconds. Servers that advance together, in slices, meet the same."""
    tasks = {users: asyncio.create_task(users.turn_or_error()) for users in crowds}
    while going := [users for users, task in tasks.items() if not task.done()]:
        last = min(going, key=lambda users: users.progress)
        with last.server.awake():
            await asyncio.wait([tasks[last]], timeout=_SLICE_SECONDS if len(going) > 1 else None)
    return [task.result() for task in tasks.values()]


class _Refused(Exception):
    pass


class _Users:
    def __init__(self, server: EngineServer, crowd: Crowd) -> None:
        self.server, self._crowd = server, crowd
        self._salt, self._began, self._tokens = uuid.uuid4().hex, server.now(), 0
        with server.awake():
            self._model = server.model["id"]

    @property
    def progress(self) -> float:
        """Seconds count too, so that a server that hangs does not keep the others waiting for ever."""
        return self._tokens + self.server.now() - self._began

    async def turn_or_error(self) -> Turn | EngineError:
        try:
            return await self._turn()
        except (aiohttp.ClientError, TimeoutError, _Refused) as error:
            return self.server.failure(f"the engine failed a request ({error or type(error).__name__})")

    async def _turn(self) -> Turn:
        # A server that resumes would close a connection that was kept open, as having idled.
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        timeout = aiohttp.ClientTimeout(sock_read=_SILENT_SECONDS)
        async with aiohttp.ClientSession(timeout=timeout, connector=connector) as session:
            users = [asyncio.create_task(self._user(session, user)) for user in range(self._crowd.cell.concurrency)]
            try:
                done, _ = await asyncio.wait(users, return_when=asyncio.FIRST_COMPLETED)
                done.pop().result()
            finally:
                for user in users:
                    user.cancel()
                await asyncio.gather(*users, return_exceptions=True)
            if len(users) > 1:  # by the end of this one, the engine has dropped those that were cancelled
                last = Question(0, "", self._crowd.counted[0].question.ids[-1:], 0)
                await self._ask(session, Answer(last, self.server.now()), 2)
                settled = self.server.now() + _SETTLE_SECONDS
                while (left := settled - self.server.now()) > 0:
                    await asyncio.sleep(left)
        return self._crowd.turn()

    async def _user(self, session: Any, user: int) -> None:
        for answer, most in self._crowd.requests_of(user):
            await self._ask(session, answer, most)

    async def _ask(self, session: Any, answer: Answer, most: int) -> None:
        question = answer.question
        body = {
            "model": self._model,
            "prompt": question.ids,
            "max_tokens": most,
            "temperature": self._crowd.cell.temperature,
            "cache_salt": f"{self._salt}{question.lap}",
            "ignore_eos": self._crowd.traffic.ignore_eos,
            "stream": True,
            "stream_options": {"include_usage": True, "continuous_usage_stats": True},
        }
        had = 0
        async with session.post(f"{self.server.url}/v1/completions", json=body) as response:
            if not response.ok:
                raise _Refused(await response.text())
            async for line in response.content:
                if line.startswith(b"data: {"):
                    if "error" in (chunk := json.loads(line[6:])):
                        raise _Refused(chunk["error"])
                    answer.text += "".join(choice["text"] for choice in chunk["choices"])
                    if (has := (chunk.get("usage") or {}).get("completion_tokens", had)) > had:
                        answer.arrivals.append((self.server.now(), has - had))
                        self._tokens += has - had
                        had = has
        if not had:
            raise _Refused("an answer had no tokens")
