"""A real Ray cluster on loopback: a head without CPUs, and two worker nodes."""

import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support import ROOT, s3

NODE = {"node_ip_address": "127.0.0.1", "num_gpus": 0, "resources": {"TPU": 0}}
"""With no TPU to describe, Ray does not ask Google's metadata server about one."""

SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",  # Else the head still reports that they are off.
    # Else Ray swaps 127.0.0.1 for the address that routes to 8.8.8.8. It reads this on import.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_memory_monitor_refresh_ms": "0",
    # Ray gives workers a low priority, at which they starve beside any other busy process.
    "RAY_worker_niceness": "0",
    # A new worker imports for seconds, so none is started unasked and none is ended for idling.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_idle_worker_killing_time_threshold_ms": "3600000",
    # A killed node fails its checks at once. A slow one still has Ray's 10 s for each.
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "300",
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
}


@contextmanager
def local_cluster(s3_endpoint=None):
    """Yields it. This process and its children have the settings to join it."""
    # A short name, since Ray's sockets go there.
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        # Unless this file names a provider, the head asks three clouds' metadata servers which
        # one it is on, even with usage stats off.
        Path(folder, "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
        own = {"HOME": folder, "XDG_CACHE_HOME": folder, "RAY_TMPDIR": folder}
        if s3_endpoint:
            own |= s3.SETTINGS | {"AWS_ENDPOINT_URL": s3_endpoint}
        for name, value in (SETTINGS | own).items():
            patch.setenv(name, value)
        patch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
        import ray
        from ray.cluster_utils import Cluster

        patch.setattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)  # If it was imported.
        cluster = Cluster()
        try:
            unused = {"include_dashboard": False, "include_log_monitor": False, "no_monitor": True}
            cluster.add_node(num_cpus=0, **unused, **NODE)
            for _ in range(2):
                cluster.add_node(num_cpus=1, **NODE)
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()
