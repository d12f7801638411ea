"""The line to Temporal."""

import asyncio
import logging

from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client
from temporalio.envconfig import ClientConfig
from temporalio.runtime import LogForwardingConfig, LoggingConfig, Runtime, TelemetryConfig
from temporalio.service import RPCError

from clew.schema.failures import ClewError

_CONNECT_SECONDS = 20


async def connect(address: str, *, logs: bool) -> Client:
    """The namespace, TLS and an API key come from Temporal's usual variables and profile."""
    # Left to itself, the library logs on standard output, in colour, for every retry of every call.
    to_stderr = LoggingConfig(LoggingConfig.default.filter, LogForwardingConfig(logging.getLogger("temporalio")))
    runtime = Runtime(telemetry=TelemetryConfig(logging=to_stderr if logs else None))
    try:
        async with asyncio.timeout(_CONNECT_SECONDS):
            config = ClientConfig.load_client_connect_config()
            config["target_host"] = address
            client = await Client.connect(**config, runtime=runtime)
            await client.workflow_service.describe_namespace(DescribeNamespaceRequest(namespace=client.namespace))
            return client
    except (RuntimeError, ValueError, RPCError, TimeoutError) as error:
        remedy = "Check the address, and TEMPORAL_NAMESPACE. `temporal server start-dev` starts one on localhost:7233."
        raise ClewError(f"Cannot use Temporal at {address}: {str(error)[:300] or 'no answer'}.", remedy) from None
