"""Importing this stops Serve from starting a proxy. Ray's workers do so when the ingress has the port itself.

With direct ingress, Serve's controller insists on a proxy, whatever `proxy_location` says.
"""

from ray.serve._private.proxy_state import ProxyStateManager

setattr(ProxyStateManager, "_get_target_nodes", lambda self, proxy_nodes: [])  # noqa: B010
