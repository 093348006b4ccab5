from pathlib import Path


def pytest_addoption(parser):
    parser.addoption(
        "--kuberay-crd",
        type=Path,
        default=Path(__file__).parents[3] / "shared/data/kuberay/rayclusters-crd.yaml.gz",
        help="ray-operator/config/crd/bases/ray.io_rayclusters.yaml of KubeRay 1.7, gzipped. "
        "Without that file, a RayCluster's own fields are not validated",
    )
