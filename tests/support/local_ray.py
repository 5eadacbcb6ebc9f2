"""A real Ray cluster on loopback that contacts nothing else."""

import os
from contextlib import contextmanager
from unittest import mock

# Ray reads some of these when it is imported. Without the last it finds its address by a socket aimed at a public host.
ENVIRONMENT = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
NODE = {"node_ip_address": "127.0.0.1", "num_gpus": 0, "object_store_memory": 100 << 20}
# So that a lost node is noticed in a second, not in half a minute.
HEALTH_CHECKS = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 300, "health_check_failure_threshold": 3}


@contextmanager
def cluster_of(*cores):
    """One node for each count of cores. The first is the head."""
    with mock.patch.dict(os.environ, ENVIRONMENT):
        import ray
        from ray._private.node import Node
        from ray.cluster_utils import Cluster

        assert ray.util.get_node_ip_address() == "127.0.0.1"
        # Ray starts its API server even with the dashboard off, and that asks the clouds' metadata services where it
        # is running even with usage statistics off. Tasks do not need it.
        with mock.patch.object(Node, "start_api_server"):
            cluster = Cluster(enable_token_auth=False)
            try:
                cluster.add_node(
                    num_cpus=cores[0], include_dashboard=False, no_monitor=True, _system_config=HEALTH_CHECKS, **NODE
                )
                for count in cores[1:]:
                    cluster.add_node(num_cpus=count, **NODE)
                ray.init(address=cluster.address, _node_ip_address="127.0.0.1", log_to_driver=False)
                yield cluster
            finally:
                ray.shutdown()
                cluster.shutdown()
