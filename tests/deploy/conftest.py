from pathlib import Path


def pytest_addoption(parser):
    parser.addoption(
        "--kuberay-crd",
        type=Path,
        default=Path(__file__).parents[3] / "shared/data/kuberay/rayclusters-crd.yaml.gz",
        help="KubeRay's RayCluster CRD, as gzipped YAML",
    )
