import pytest
from support import HAS_TORCH, Cluster

collect_ignore_glob = [] if HAS_TORCH else ["torch_*", "quality_test.py", "frameworks_test.py"]
pytest.register_assert_rewrite("user_programs")


@pytest.fixture
def cluster(tmp_path):
    cluster = Cluster(tmp_path)
    yield cluster
    cluster.close()
