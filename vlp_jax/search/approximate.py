"""Approximate search with FAISS's HNSW graphs, which it holds in memory."""

from types import ModuleType

import numpy as np

from vlp_jax.errors import UserError
from vlp_jax.search.storage import Side

_LINKS, _EF_CONSTRUCTION, _EF_SEARCH = 32, 200, 128


def require_faiss() -> ModuleType:
    try:
        import faiss
    except ImportError as error:
        raise UserError("Approximate search needs the faiss extra. Run pip install '.[faiss]'.") from error
    return faiss


def write_graph(side: Side) -> None:
    faiss = require_faiss()
    graph = faiss.IndexHNSWFlat(side.width, _LINKS, faiss.METRIC_INNER_PRODUCT)
    graph.hnsw.efConstruction = _EF_CONSTRUCTION
    graph.add(side.vectors)
    with side.file("faiss").open("wb") as file:  # Given a path, FAISS would not raise an OSError for a full disk.
        faiss.write_index(graph, faiss.PyCallbackIOWriter(file.write))


class Graph:
    def __init__(self, side: Side) -> None:
        path = side.file("faiss")
        if not path.is_file():
            raise UserError(f"{side.folder} has no graph for approximate search. Index again with --approximate.")
        try:
            self._graph = require_faiss().read_index(str(path))
        except RuntimeError as error:
            raise UserError(f"{path} is damaged. Copy the index again, or search exactly.") from error

    def nearest(self, query_D: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        self._graph.hnsw.efSearch = max(_EF_SEARCH, 2 * count)
        score_1K, item_1K = self._graph.search(query_D[None], count)
        return item_1K[item_1K >= 0], score_1K[item_1K >= 0]
