"""Write any ensemble of trees, as Treelite has read it, as one TreeEnsembleRegressor."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from onnx import numpy_helper

from onnxd.worker.export.tables.graph import ML, Graph
from onnxd.worker.values import Array

# Treelite's codes for the type of a node, and for its comparison.
_LEAF, _CATEGORICAL = 0, 2
_LESS_THAN = 2
# LightGBM reads any number up to this size as zero.
LIGHTGBM_ZERO = float(np.float32(1e-35))
# The operator's output is a float32, which rounds a larger sum by more than 1e-5.
_MAX_SUM_IN_ONE_FLOAT = 128


@dataclass(frozen=True)
class Splits:
    """The nodes of all trees, from which rows are made that lie at the thresholds."""

    roots: Array
    # -1 where a node has no threshold.
    features: Array
    # A value up to its threshold goes left.
    thresholds: Array
    # -1 where there is no child.
    left: Array
    right: Array
    # By feature, the categories that nodes test for.
    categories: dict[int, set[int]] = field(default_factory=dict)

    @classmethod
    def joined(cls, parts: Sequence[tuple["Splits", int]]) -> "Splits":
        """Of several estimators, each with the number of its features, which lie side by side."""
        arrays, categories, first_node, first_feature = [], dict[int, set[int]](), 0, 0
        for splits, width in parts:
            roots, features, left, right = (
                np.where(indices < 0, -1, indices + first)
                for indices, first in (
                    (splits.roots, first_node),
                    (splits.features, first_feature),
                    (splits.left, first_node),
                    (splits.right, first_node),
                )
            )
            arrays.append((roots, features, splits.thresholds, left, right))
            categories |= {first_feature + i: known for i, known in splits.categories.items()}
            first_node, first_feature = first_node + len(features), first_feature + width
        roots, features, thresholds, left, right = map(np.concatenate, zip(*arrays, strict=True))
        return cls(roots, features, thresholds, left, right, categories)


def largest_to_go_left(thresholds: Array, is_strict: Array, rounds_to_float32: bool) -> Array:
    """The largest doubles that the library sends left, at `x <= t` or, where strict, `x < t`."""
    limits = thresholds.astype(np.float64)
    limits = np.where(is_strict | (limits == -LIGHTGBM_ZERO), np.nextafter(limits, -np.inf), limits)
    if not rounds_to_float32:
        return limits
    with np.errstate(over="ignore", invalid="ignore"):
        below = limits.astype(np.float32)
        below = np.where(below > limits, np.nextafter(below, np.float32(-np.inf)), below)
        halfway = (below.astype(np.float64) + np.nextafter(below, np.float32(np.inf))) / 2
        rounds_down = halfway.astype(np.float32) == below
    return np.where(rounds_down, halfway, np.nextafter(halfway, -np.inf))


class _Ensemble:
    """The operator's attributes, gathered tree by tree."""

    def __init__(self, model: Any, rounds_to_float32: bool) -> None:
        self.header = model.get_header_accessor().get_field
        self._rounds_to_float32 = rounds_to_float32
        self._class_count = int(self.header("num_class").max())
        self.width = int(self.header("num_target")[0]) * self._class_count
        self.nodes: dict[str, list[Array]] = defaultdict(list)
        self.leaves: dict[str, list[Array]] = defaultdict(list)
        self.categories: dict[int, set[int]] = defaultdict(set)
        self.trees_per_output = np.zeros(self.width)
        outputs = self.header("target_id") * self._class_count + self.header("class_id")
        for tree in range(model.num_tree):
            get = model.get_tree_accessor(tree).get_field
            self._add_nodes(tree, get)
            self._add_leaves(tree, get, int(outputs[tree]))

    def _add_nodes(self, tree: int, get: Any) -> None:
        kinds = get("node_type")
        is_strict = get("cmp") == _LESS_THAN
        nodes = {
            "featureids": get("split_index").clip(0),
            "modes": np.where(kinds == _LEAF, "LEAF", "BRANCH_LEQ"),
            "values": largest_to_go_left(get("threshold"), is_strict, self._rounds_to_float32),
            "truenodeids": get("cleft").clip(0),
            "falsenodeids": get("cright").clip(0),
            "missing_value_tracks_true": get("default_left").astype(int),
        }
        if (kinds == _CATEGORICAL).any():
            nodes = self._with_category_tests(nodes, get)
        count = len(nodes["modes"])
        for name, array in (
            nodes | {"treeids": np.full(count, tree), "nodeids": np.arange(count)}
        ).items():
            self.nodes[name].append(array)

    def _with_category_tests(self, arrays: dict[str, Array], get: Any) -> dict[str, Array]:
        """A test for a set becomes a chain of tests for equality, which share their true branch."""
        nodes = [dict(zip(arrays, row, strict=True)) for row in zip(*arrays.values(), strict=True)]
        lists = get("category_list"), get("category_list_begin"), get("category_list_end")
        is_right, (members, starts, ends) = get("category_list_right_child"), lists
        for index in np.flatnonzero(get("node_type") == _CATEGORICAL):
            node, categories = nodes[index], members[starts[index] : ends[index]].tolist()
            self.categories[int(node["featureids"])].update(categories)
            if is_right[index]:
                node["truenodeids"], node["falsenodeids"] = (
                    node["falsenodeids"],
                    node["truenodeids"],
                )
                node["missing_value_tracks_true"] = 1 - node["missing_value_tracks_true"]
            first, *rest = categories or [np.inf]
            node |= {"modes": "BRANCH_EQ", "values": float(first)}
            for category in rest:
                nodes.append(node | {"values": float(category)})
                node["falsenodeids"], node = len(nodes) - 1, nodes[-1]
        return {name: np.array([node[name] for node in nodes]) for name in arrays}

    def _add_leaves(self, tree: int, get: Any, output: int) -> None:
        leaves = np.flatnonzero(get("node_type") == _LEAF)
        if len(vectors := get("leaf_vector")):
            outputs = np.arange(self.width)
            weights = vectors[get("leaf_vector_begin")[leaves, None].astype(int) + outputs]
        else:
            outputs, weights = np.array([output]), get("leaf_value")[leaves, None]
        self.trees_per_output[outputs] += 1
        # Most leaves of a grown forest vote for one class. Each leaf keeps at least one weight.
        is_kept = (weights != 0) | (~weights.any(1, keepdims=True) & (outputs == outputs[0]))
        rows, columns = np.nonzero(is_kept)
        self.leaves["treeids"].append(np.full(len(rows), tree))
        self.leaves["nodeids"].append(leaves[rows])
        self.leaves["ids"].append(outputs[columns])
        self.leaves["weights"].append(weights[rows, columns].astype(np.float64))

    def splits(self) -> Splits:
        sizes = [*map(len, self.nodes["modes"])]
        roots = np.cumsum([0, *sizes[:-1]])
        nodes = {name: np.concatenate(parts) for name, parts in self.nodes.items()}
        left, right = (
            np.where(nodes["modes"] == "LEAF", -1, nodes[side] + np.repeat(roots, sizes))
            for side in ("truenodeids", "falsenodeids")
        )
        features = np.where(nodes["modes"] == "BRANCH_LEQ", nodes["featureids"], -1)
        return Splits(roots, features, nodes["values"], left, right, self.categories)


def write_forest(
    graph: Graph, model: Any, matrix: str, rounds_to_float32: bool
) -> tuple[str, Splits]:
    """The model's answers, past its link function, and its splits."""
    ensemble = _Ensemble(model, rounds_to_float32)
    header, width = ensemble.header, ensemble.width
    nodes, leaves = (
        {name: np.concatenate(parts) for name, parts in lists.items()}
        for lists in (ensemble.nodes, ensemble.leaves)
    )
    # Dividing last keeps a count of votes exact, and with it a tie.
    divisors = ensemble.trees_per_output if header("average_tree_output")[0] else np.ones(width)
    largest = np.zeros((model.num_tree, width))
    np.maximum.at(largest, (leaves["treeids"], leaves["ids"]), np.abs(leaves["weights"]))
    largest_sum = largest.sum(0).max()
    is_large = largest_sum / divisors.min() > _MAX_SUM_IN_ONE_FLOAT
    is_split = is_large and header("postprocessor") == "identity"
    if is_split:
        leaves = _coarse_and_fine(leaves, largest_sum, width)
    attributes = {
        "nodes_values_as_tensor": numpy_helper.from_array(nodes.pop("values")),
        "target_weights_as_tensor": numpy_helper.from_array(leaves.pop("weights")),
        **{f"nodes_{name}": array.tolist() for name, array in nodes.items()},
        **{f"target_{name}": array.tolist() for name, array in leaves.items()},
    }
    targets = 2 * width if is_split else width
    sums = graph.add("TreeEnsembleRegressor", matrix, domain=ML, n_targets=targets, **attributes)
    sums = graph.to_double(sums)
    if is_split:
        sums = graph.add("MatMul", sums, np.vstack([np.eye(width)] * 2))
    if (divisors != 1).any():
        sums = graph.add("Div", sums, divisors)
    if (base := header("base_scores").astype(np.float64)).any():
        sums = graph.add("Add", sums, base)
    return _linked(graph, sums, header), ensemble.splits()


def _coarse_and_fine(leaves: dict[str, Array], largest_sum: float, width: int) -> dict[str, Array]:
    """Two outputs for each: multiples of a step, whose sum is exact in float32, and the rest."""
    step = 2.0 ** (np.ceil(np.log2(largest_sum)) - 23)
    coarse = np.round(leaves["weights"] / step) * step
    doubled = {name: np.repeat(array, 2) for name, array in leaves.items()}
    doubled["weights"] = np.column_stack([coarse, leaves["weights"] - coarse]).ravel()
    doubled["ids"][1::2] += width
    return doubled


def _linked(graph: Graph, sums: str, header: Any) -> str:
    match header("postprocessor"):
        case "identity" | "identity_multiclass":
            return sums
        case "sigmoid" | "multiclass_ova":
            if (alpha := float(header("sigmoid_alpha")[0])) != 1:
                sums = graph.add("Mul", sums, alpha)
            return graph.add("Sigmoid", sums)
        case "softmax" | "max_index":
            return graph.add("Softmax", sums, axis=1)
        case "exponential":
            return graph.add("Exp", sums)
        case "signed_square":
            return graph.add("Mul", sums, graph.add("Abs", sums))
        case "hinge":
            return graph.to_double(graph.add("Greater", sums, 0.0))
        case "logarithm_one_plus_exp":
            return graph.add("Log", graph.add("Add", graph.add("Exp", sums), 1.0))
    raise ValueError(f"its link function, {header('postprocessor')}, is unknown")
