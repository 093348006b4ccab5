"""The service on a Ray cluster that it did not start."""

from concurrent.futures import ThreadPoolExecutor

from serving import answer, prompt, serve_checking, until
from two_nodes import two_nodes


def test_a_lost_nodes_requests_go_on_and_its_ranks_start_on_the_next_node_to_join():
    def nodes():
        return {rank.node for rank in kv.status().ranks if rank.grant_bytes}

    flags = "--ranks", 2, "--device-tokens", 2048, "--host-size", "1MiB"
    with two_nodes() as cluster, serve_checking(*flags, "--ray-address", cluster.address, env=cluster.env) as served:
        kv, (head, worker) = served.client, cluster.nodes
        assert nodes() == {head, worker}
        with ThreadPoolExecutor() as threads:
            results = [threads.submit(kv.generate, prompt(seed, 8), 1500) for seed in range(2)]
            until(lambda: all(rank.running for rank in kv.status().ranks))
            cluster.kill_node(worker)
            assert [result.result().tokens for result in results] == [
                answer(prompt(seed, 8), 1500) for seed in range(2)
            ]
        new = cluster.add_node()
        until(lambda: nodes() == {head, new}, 90)
        assert {node.node for node in served.wait_idle().nodes} == {head, new}
