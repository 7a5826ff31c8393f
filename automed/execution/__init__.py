"""Running jobs in the driver process, on a private local Ray cluster, or on an existing cluster.

Ray reads its environment variables on import. Modules that import Ray at their top level are
therefore imported only inside `LocalRayCluster.connect_driver` or `connect_cluster`.
"""

from automed.execution.connection import connect_cluster
from automed.execution.local_cluster import (
    LocalRayCluster,
    apply_local_ray_settings,
    create_ray_directory,
)

__all__ = ["LocalRayCluster", "apply_local_ray_settings", "connect_cluster", "create_ray_directory"]
