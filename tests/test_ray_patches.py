"""Checks that Ray's source still has what our patches and variables rely on. tests/e2e has their effects."""

import inspect
import re
from pathlib import Path

import pytest
import ray
import uvicorn
from ray._private import node, services
from ray.serve._private import (
    application_state,
    controller,
    deployment_state,
    http_util,
    proxy,
    proxy_state,
    replica,
    router,
)

from app.cli import environment
from app.deployments import ray_patches
from tests.servers import ROOT

RELIED_ON = {
    "confine_to_loopback": [(replica, "= add_port_to_grpc_server(")],
    "limit_http_servers": [
        (uvicorn.Config.__init__, 'HTTPProtocolType | str = "auto"'),
        (uvicorn.Config.load, "HTTP_PROTOCOLS.get(self.http"),
        (uvicorn.Server.startup, "config.http_protocol_class("),
        (http_util.start_asgi_http_server, "enable_so_reuseport: bool"),
        (http_util.start_asgi_http_server, "(server.serve(sockets=[sock])), server"),
        (replica, "await start_asgi_http_server("),
        (proxy, "self._start_http_server_task = event_loop.create_task( start_asgi_http_server("),
        (controller, "def get_proxies(self) -> Dict[NodeId, ActorHandle]"),
    ],
    "_stop_proxies_last": [
        (controller, "self.proxy_state_manager.shutdown()"),
        (controller, "self.deployment_state_manager.is_ready_for_shutdown()"),
    ],
    "report_demand": [
        (router, "add_metrics_point( {QUEUED_REQUESTS_KEY: self.num_queued_requests}, timestamp )"),
        (router, "self.num_requests_sent_to_replicas[replica_id] += 1"),
    ],
    "run_without_proxy": [
        (controller, "call_function_from_import_path(RAY_SERVE_CONTROLLER_CALLBACK_IMPORT_PATH)"),
        (proxy_state, "def _get_target_nodes(self, proxy_nodes"),
        (proxy_state, "self._get_target_nodes("),
        (deployment_state, "def get_ingress_membership_version(self)"),
        (controller, ".get_ingress_membership_version()"),
    ],
    "leave_out_unused_processes": [
        (node.Node.start_head_processes, "self.start_monitor()"),
        (node.Node.start_head_processes, "self.start_api_server("),
        (node.Node.start_ray_processes, "self.start_log_monitor()"),
        (node.Node.start_ray_processes, "self.start_raylet("),
        (services.start_raylet, "_command_memory_profileable( ray_constants.PROCESS_TYPE_DASHBOARD_AGENT"),
        (services.start_raylet, "_command_memory_profileable( ray_constants.PROCESS_TYPE_RUNTIME_ENV_AGENT"),
    ],
    "_start_workers_early": [
        (services.start_raylet, "--num_prestart_python_workers="),
        (services.start_raylet, "--maximum_startup_concurrency="),
        (services.start_raylet, "start_ray_process( command, ray_constants.PROCESS_TYPE_RAYLET,"),
    ],
    "_block_stop_signals": [
        (services.start_gcs_server, "start_ray_process("),
        (services.start_ray_process, "signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})"),
        (node.Node, "self.kill_all_processes("),
    ],
}


def source(code):
    """The source of a module, class or function, on one line."""
    return " ".join(inspect.getsource(code).split())


@pytest.mark.parametrize("patch", RELIED_ON)
def test_the_code_under_a_patch_is_unchanged(patch):
    assert [text for code, text in RELIED_ON[patch] if text not in source(code)] == []


def test_every_patch_is_checked_and_gives_its_reason():
    functions = dict(inspect.getmembers(ray_patches, inspect.isfunction))
    patches = {name for name, each in functions.items() if re.search(r" _replace\(\s*\w+,", source(each))}
    assert patches == RELIED_ON.keys()
    reasons = {functions[name].__doc__.partition(":")[0] for name in patches}
    assert reasons == {"Safety", "Throughput", "Latency", "Memory"}


def test_an_application_still_follows_the_target_state_that_live_models_edit():
    reconcile = source(application_state.ApplicationState._reconcile_target_deployments)
    assert "self._target_state.deployment_infos" in reconcile and "self._delete_deployment(" in reconcile
    assert "build.deployment_infos, config" in source(application_state.ApplicationState.apply_app_config)


def test_the_log_lines_that_we_drop_are_still_written():
    assert "def _record_errors_and_metrics(" in source(replica) and "rejecting request" in source(replica)


def test_ray_reads_every_variable_that_we_set():
    files = Path(environment.__file__), ROOT / "cluster/rayservice.yaml", ROOT / "cluster/ray-up.yaml"
    names = set(re.findall(r'(?:"|name: |--env )(RAY_\w+)', "".join(path.read_text() for path in files)))
    folder = Path(ray.__file__).parent
    readers = [
        folder / "core/src/ray/raylet/raylet",  # its settings are named in lower case, and without the prefix
        *folder.glob("**/*constants.py"),
        folder / "_common/usage/usage_lib.py",
    ]
    known = b"".join(path.read_bytes() for path in readers)
    assert len(names) > 20
    assert [name for name in names if re.sub("RAY_(?=[a-z])", "", name).encode() not in known] == []
