"""Says what to install when an import fails, as it does in `ringloom-client` or without an extra."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ringloom.support.errors import MissingPackageError

_WHOLE = "Install the whole package in place of the client: pip uninstall ringloom-client && pip install ringloom"
_SERVICE = "Install it with the service: pip install 'ringloom[serve]'"
_ADVICE = {
    **dict.fromkeys(("torch", "xdsl", "scipy", "immutabledict"), f"{_WHOLE}, or 'ringloom[serve]' for the service"),
    **dict.fromkeys(("fastapi", "starlette", "pydantic", "uvicorn", "prometheus_client"), _SERVICE),
}


@contextmanager
def naming_what_to_install(subject: str) -> Iterator[None]:
    """Turns a failed import into an error that says what `subject`, such as "This command", needs and how to get it."""
    try:
        yield
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if isinstance(error, MissingPackageError) or package not in _ADVICE:
            raise
        message = f"{subject} needs {package}, which is not installed. {_ADVICE[package]}."
        raise MissingPackageError(message, name=package) from None


def with_advice(package: str, load: Callable[[str], object]) -> Callable[[str], object]:
    """A package's `__getattr__`, which loads a name and says what to install if that fails."""

    def attribute(name: str) -> object:
        with naming_what_to_install(f"{package}.{name}"):
            return load(name)

    return attribute
