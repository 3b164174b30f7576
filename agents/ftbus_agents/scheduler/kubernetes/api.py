"""Connects to the API server, and turns its failures into errors that an operator can read."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import httpx2
import yaml  # type: ignore[import-untyped, unused-ignore]
from lightkube import ApiError, AsyncClient, ConfigError, KubeConfig

from ftbus import InvalidInput
from ftbus.textfile import check_small_files, read_text
from ftbus_agents.scheduler.backend import BackendError

COMPONENT = "ftbus-scheduler"

_TIMEOUT_S = 20.0


class ApiStatusError(BackendError):
    """The API server answered a request with this HTTP error status."""

    def __init__(self, message: str, status: int | None) -> None:
        super().__init__(message)
        self.status = status


@contextlib.contextmanager
def trying_to(action: str) -> Iterator[None]:
    """Raise any failure in the block as a BackendError that says "cannot ACTION: why"."""
    try:
        yield
    except ApiError as error:
        causes = error.status.details and error.status.details.causes
        why = " ".join(each.message or "" for each in (error.status, *(causes or ())))
        raise ApiStatusError(f"cannot {action}: {why}", error.status.code) from None
    except httpx2.HTTPStatusError as error:
        status = error.response.status_code
        raise ApiStatusError(f"cannot {action}: {error.response.reason_phrase}", status) from None
    except (httpx2.HTTPError, ConfigError, OSError, ValueError) as error:
        raise BackendError(f"cannot {action}: {str(error) or type(error).__name__}") from None


def open_client(kubeconfig: Path | None) -> AsyncClient:
    """Make a client from a kubeconfig file.

    With no file it uses $KUBECONFIG, the pod's service account or ~/.kube/config, in that order.
    """
    if kubeconfig is None and os.environ.get("KUBECONFIG"):
        kubeconfig = Path(os.environ["KUBECONFIG"])
    if kubeconfig is None and "KUBERNETES_SERVICE_HOST" not in os.environ:
        kubeconfig = Path.home() / ".kube/config"
        if not kubeconfig.exists():
            raise InvalidInput("no cluster to talk to: give --kubeconfig, or run in a pod")
    try:
        config = _read_kubeconfig(kubeconfig) if kubeconfig else KubeConfig.from_service_account()
        return AsyncClient(config, field_manager=COMPONENT, timeout=httpx2.Timeout(_TIMEOUT_S))
    except InvalidInput:
        raise
    except KeyError as error:
        problem = f"{error} is missing"
    except (AssertionError, AttributeError, ConfigError, OSError, TypeError, ValueError) as error:
        problem = str(error)
    except RecursionError:
        problem = "it is nested too deeply"
    except (yaml.YAMLError, httpx2.InvalidURL) as error:
        problem = " ".join(str(error).split())
    raise InvalidInput(f"cannot use {kubeconfig or 'the service account'}: {problem}")


def _read_kubeconfig(path: Path) -> KubeConfig:
    document = yaml.safe_load(read_text(path))
    if not isinstance(document, dict):
        raise InvalidInput(f"{path} is not a kubeconfig file")
    config = KubeConfig.from_dict(document, fname=path)
    # lightkube would send the credentials to a default address.
    if not all(each["cluster"].get("server") for each in document["clusters"]):
        raise InvalidInput(f"{path} has a cluster with no server")
    named = [each.certificate_auth for each in config.clusters.values()]
    named += [
        name for each in config.users.values() for name in (each.client_cert, each.client_key)
    ]
    check_small_files(*(path.parent / name for name in named if name))
    return config
