"""Says what to install when an import fails, as it does in `ringloom-client` or without an extra."""

from collections.abc import Iterator
from contextlib import contextmanager

from ringloom.errors import MissingPackageError

_WHOLE = "Install the whole package in place of the client: pip uninstall ringloom-client && pip install ringloom"
_SERVICE = "Install it with the service: pip install 'ringloom[serve]'"
_ADVICE = {
    **dict.fromkeys(("torch", "xdsl", "scipy", "immutabledict"), f"{_WHOLE}, or 'ringloom[serve]' for the service"),
    **dict.fromkeys(("fastapi", "starlette", "pydantic", "uvicorn", "prometheus_client"), _SERVICE),
}


@contextmanager
def naming_what_to_install(subject: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if isinstance(error, MissingPackageError) or package not in _ADVICE:
            raise
        message = f"{subject} needs {package}, which is not installed. {_ADVICE[package]}."
        raise MissingPackageError(message, name=package) from None
