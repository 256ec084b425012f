"""Patches Serve's controller on import. Ray's workers import this when the ingress has the port itself."""

import time

from ray.serve._private.deployment_state import DeploymentStateManager
from ray.serve._private.proxy_state import ProxyStateManager

# With direct ingress, the controller insists on a proxy, whatever `proxy_location` says.
setattr(ProxyStateManager, "_get_target_nodes", lambda self, proxy_nodes: [])  # noqa: B010
# The controller frees ports only when this version changes, which it does not for a replica that dies while
# starting. That replica would keep the only port for ever.
setattr(DeploymentStateManager, "get_ingress_membership_version", lambda self: time.monotonic_ns())  # noqa: B010
