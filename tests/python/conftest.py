import pytest
from lab import Unavailable, checked_unshare
from lab_support import PROGRAMS
from support import HAS_TORCH, Cluster

collect_ignore_glob = [] if HAS_TORCH else ["torch_*", "quality_test.py", "frameworks_test.py"]
pytest.register_assert_rewrite("user_programs")


@pytest.fixture
def cluster(tmp_path):
    cluster = Cluster(tmp_path)
    yield cluster
    cluster.close()


@pytest.fixture
def can_make_a_lab():
    if not (PROGRAMS / "ferrule-lab-switch").exists():
        pytest.skip("needs ./dev build")
    try:
        checked_unshare()
    except Unavailable as error:
        pytest.skip(str(error))
