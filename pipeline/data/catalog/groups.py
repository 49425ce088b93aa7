"""Each video's group. All videos of a group are in the same fold, and on the same side of `holdout`."""

import numpy as np
import polars as pl

from pipeline.readers.videos.clip_names import get_source_ids
from pipeline.storage.hashing import hash_strings


def find_dominant_value(values: np.ndarray) -> np.ndarray:
    """Return a mask of the rows that share one non-zero value, if they are more than half of all rows."""
    median = np.partition(values, len(values) // 2)[len(values) // 2]
    is_median = values == median
    return is_median & (median != 0) & (2 * is_median.sum() > len(values))


def label_components(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return, for each edge between the nodes `left` and `right`, the smallest node of its connected component."""
    from scipy.sparse import coo_array, csgraph

    nodes, edges = np.unique([left, right], return_inverse=True)  # edges: (2, edge_count) indices into nodes
    graph = coo_array((np.ones(len(left), bool), tuple(edges)), shape=(len(nodes), len(nodes)))
    _, components = csgraph.connected_components(graph, directed=False)
    _, first_indices = np.unique(components, return_index=True)
    return nodes[first_indices[components[edges[0]]]]


def _merge_linked_groups(groups: np.ndarray, has_uploader: np.ndarray, links: np.ndarray) -> np.ndarray:
    """Return `groups` after merging those that share a non-zero value of `links`.

    The merged group takes its uploader's hash, or else the link's, so that a further clip does not move it.
    """
    edges = pl.DataFrame({"group": groups, "link": links, "has_uploader": has_uploader}).filter(pl.col("link") != 0)
    is_shared = pl.col("link").is_duplicated()
    edges = edges.filter(is_shared).unique(["group", "link"]).filter(is_shared)
    if edges.is_empty():
        return groups
    group_nodes, link_nodes = (edges[name].rank("dense").to_numpy().astype(np.int64) for name in ("group", "link"))
    edges = edges.with_columns(component=label_components(group_nodes, -link_nodes))  # ranks start at 1
    merged = pl.coalesce(pl.col("group").filter("has_uploader").min(), pl.col("link").min()).over("component")
    edges = edges.select("group", merged=merged).unique()
    return pl.Series(groups).replace(edges["group"], edges["merged"]).to_numpy()


def assign_groups(ids: pl.Series, uploaders: np.ndarray, source_videos: list[np.ndarray]) -> np.ndarray:
    """Return an int64 group for each id, from hashes of its uploader and of its source video, which are 0 if unknown.

    A value that most of the corpus shares would leave one fold with most videos, and so counts as unknown.
    """
    has_uploader = (uploaders != 0) & ~find_dominant_value(uploaders)
    named_sources = hash_strings(get_source_ids(ids).to_list())
    groups = np.where(has_uploader, uploaders, named_sources)
    for links in (named_sources, *source_videos) if has_uploader.any() else source_videos:
        groups = _merge_linked_groups(groups, has_uploader, np.where(find_dominant_value(links), np.uint64(0), links))
    return (groups >> np.uint64(1)).astype(np.int64)
