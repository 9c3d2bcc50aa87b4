"""Reads the body of a request into a file, up to a limit."""

import asyncio
from typing import BinaryIO

from starlette.requests import ClientDisconnect, Request

from ringloom.service.refusals import Refusal

# A client that sends nothing for so many seconds loses its place.
_STALL_SECONDS = 60
# The rest of the body is not wanted.
_CLOSE = {"Connection": "close"}


def _too_large(most: int) -> Refusal:
    detail = f"The interface allows at most {most:,} bytes here. Check the file, or send fewer rows in one job."
    return Refusal(413, "too_large", detail, _CLOSE)


def check_length(request: Request, most: int) -> None:
    """Refuses a body by its declared length, before a byte of it is read."""
    if int(request.headers.get("Content-Length", 0)) > most:
        raise _too_large(most)


async def receive(request: Request, file: BinaryIO, most: int) -> None:
    """Writes the body to the file. It counts the bytes itself, as a body in chunks declares no length."""
    size, loop = 0, asyncio.get_running_loop()
    try:
        async with asyncio.timeout(_STALL_SECONDS) as stall:
            async for piece in request.stream():
                if (size := size + len(piece)) > most:
                    raise _too_large(most)
                file.write(piece)
                stall.reschedule(loop.time() + _STALL_SECONDS)
    except TimeoutError:
        raise Refusal(408, "stalled", "The body stopped arriving. Send it again.", _CLOSE) from None
    except ClientDisconnect:
        raise Refusal(400, "cut_off", "The body was cut off. Send it again.", _CLOSE) from None
